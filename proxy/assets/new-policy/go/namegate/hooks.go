package namegate

import (
	"encoding/json"
	"strings"
)

// Policy decides queries. It may also be a PoolPolicy, a ResponsePolicy or an AliasPolicy.
type Policy interface {
	OnQuery(query Query) Verdict
}

// PoolPolicy lists the pools that its settings name, so that an apply can check them.
type PoolPolicy interface {
	Pools() []string
}

// ResponsePolicy sees replies from backends and from the cache.
type ResponsePolicy interface {
	Interests() Interests
	OnResponse(query Query, response Response) ReplyVerdict
}

// AliasPolicy sees the reply that the proxy joined from a chain of aliases.
type AliasPolicy interface {
	OnJoined(query Query, response Response, pools []string) ReplyVerdict
}

var (
	newPolicy func(settings string) (Policy, error)
	policy    Policy
)

// Export names the function that makes the policy from its settings. Call it from an init function.
// An unknown key rejects the apply, and so does an error, which should read "CAUSE; FIX".
func Export[Settings any](build func(Settings) (Policy, error)) {
	newPolicy = func(text string) (Policy, error) {
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.DisallowUnknownFields()
		var settings Settings
		if err := decoder.Decode(&settings); err != nil {
			return nil, err
		}
		return build(settings)
	}
}

//go:wasmexport namegate:policy/query-hook@1.1.0#configure
func configure(settings pointer, length uint32) pointer {
	if newPolicy == nil {
		return variant{1, "it exports no policy; call namegate.Export from an init function"}.give()
	}
	var err error
	if policy, err = newPolicy(span{settings, length}.text()); err != nil {
		return variant{1, err.Error()}.give()
	}
	var pools []string
	if policy, ok := policy.(PoolPolicy); ok {
		pools = policy.Pools()
	}
	return variant{0, pools}.give()
}

func readQuery(name pointer, length, qtype, class, flags, transport uint32) Query {
	return Query{span{name, length}.text(), uint16(qtype), uint16(class), uint16(flags), uint8(transport)}
}

//go:wasmexport namegate:policy/query-hook@1.1.0#on-query
func onQuery(name pointer, length, qtype, class, flags, transport uint32) pointer {
	return policy.OnQuery(readQuery(name, length, qtype, class, flags, transport)).give()
}

//go:wasmexport namegate:policy/response-hook@1.1.0#wanted
func wanted() pointer {
	var interests Interests
	if policy, ok := policy.(ResponsePolicy); ok {
		interests = policy.Interests()
	}
	p := result()
	p.setU8(0)
	if interests.Always {
		p.setU8(1)
	}
	writeList(p+4, interests.Types, 2, pointer.setU16)
	writeList(p+12, interests.Rcodes, 2, pointer.setU16)
	release()
	return p
}

//go:wasmexport namegate:policy/response-hook@1.1.0#on-response
func onResponse(
	name pointer, length, qtype, class, flags, transport uint32,
	rcode uint32, records pointer, count uint32,
) pointer {
	query := readQuery(name, length, qtype, class, flags, transport)
	response := readResponse(uint16(rcode), span{records, count})
	return policy.(ResponsePolicy).OnResponse(query, response).give()
}

//go:wasmexport namegate:policy/alias-hook@1.1.0#on-joined
func onJoined(
	name pointer, length, qtype, class, flags, transport uint32,
	rcode uint32, records pointer, count uint32,
	pools pointer, poolCount uint32,
) pointer {
	policy, ok := policy.(AliasPolicy)
	if !ok {
		return KeepReply().give()
	}
	query := readQuery(name, length, qtype, class, flags, transport)
	response := readResponse(uint16(rcode), span{records, count})
	return policy.OnJoined(query, response, readList(span{pools, poolCount}, 8, pointer.text)).give()
}
