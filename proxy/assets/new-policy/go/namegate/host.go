package namegate

// What the host offers. For the time and for random numbers, use time and math/rand.

import (
	"errors"
	"net/netip"
	"strings"
	"time"
)

//go:wasmimport namegate:policy/host@1.1.0 tenant
func hostTenant(result pointer)

// Tenant gives the name of the query's tenant.
func Tenant() string {
	p := result()
	hostTenant(p)
	return p.text()
}

//go:wasmimport namegate:policy/host@1.1.0 label
func hostLabel(key string, result pointer)

// Label gives one of the tenant's labels, if it has that one.
func Label(key string) (string, bool) {
	p := result()
	hostLabel(key, p)
	return p.optionalText()
}

//go:wasmimport namegate:policy/host@1.1.0 client
func hostClient(result pointer)

// Client gives the address that the query came from.
func Client() netip.Addr {
	p := result()
	hostClient(p)
	return p.address()
}

//go:wasmimport namegate:policy/host@1.1.0 asked
func hostAsked(result pointer)

// Asked gives the address that the client asked.
func Asked() netip.Addr {
	p := result()
	hostAsked(p)
	return p.address()
}

//go:wasmimport namegate:policy/host@1.1.0 default-pool
func hostDefaultPool(result pointer)

// DefaultPool tells where the query goes if this policy passes, if anywhere.
func DefaultPool() (string, bool) {
	p := result()
	hostDefaultPool(p)
	return p.optionalText()
}

//go:wasmimport namegate:policy/host@1.1.0 query-edns
func hostQueryEDNS(result pointer)

// QueryEDNS gives the query's OPT record, if it has one.
func QueryEDNS() (EDNS, bool) {
	p := result()
	if hostQueryEDNS(p); p.u8() == 0 {
		return EDNS{}, false
	}
	option := func(p pointer) EDNSOption { return EDNSOption{p.u16(), (p + 4).span().bytes()} }
	return EDNS{(p + 4).u16(), (p + 6).u8() != 0, readList((p + 8).span(), 12, option)}, true
}

// IsSigned tells whether the query has a TSIG signature.
//
//go:wasmimport namegate:policy/host@1.1.0 is-signed
func IsSigned() bool

//go:wasmimport namegate:policy/host@1.1.0 client-question
func hostClientQuestion(result pointer)

// ClientQuestion gives what the client asked. In a follow-up it may differ from the hook's query.
func ClientQuestion() (name string, qtype uint16) {
	p := result()
	hostClientQuestion(p)
	return p.text(), (p + 8).u16()
}

// IsFollowUp tells whether the query comes from a policy's Ask.
//
//go:wasmimport namegate:policy/host@1.1.0 is-follow-up
func IsFollowUp() bool

//go:wasmimport namegate:policy/host@1.1.0 ask
func hostAsk(name string, qtype uint32, hasPool bool, pool string, result pointer)

// Ask gives the reply to another question. The first time there is none: the hook should return,
// and it is called again with the reply. Unless pool is empty, it takes the place of the name's route.
func Ask(name string, qtype uint16, pool string) (Response, bool) {
	p := result()
	if hostAsk(name, uint32(qtype), pool != "", pool, p); p.u8() == 0 {
		return Response{}, false
	}
	return readResponse((p + 4).u16(), (p + 8).span()), true
}

//go:wasmimport namegate:policy/host@1.1.0 counter-add
func hostCounterAdd(key string, amount uint64, windowMs uint32) uint64

// CounterAdd adds to a counter that all workers share, and gives its value.
func CounterAdd(key string, amount uint64, window time.Duration) uint64 {
	return hostCounterAdd(key, amount, uint32(min(window.Milliseconds(), 1<<32-1)))
}

// MetricAdd adds to namegate_policy_events_total.
//
//go:wasmimport namegate:policy/host@1.1.0 metric-add
func MetricAdd(name string, amount uint64)

//go:wasmimport namegate:policy/host@1.1.0 log
func hostLog(message string)

// Log writes a line to the proxy's log.
func Log(message string) { hostLog(strings.ToValidUTF8(message, "\uFFFD")) }

//go:wasmimport namegate:policy/host@1.1.0 lists
func hostLists(result pointer)

// Lists gives the keys of the policy's lists. A list is known by its place here.
func Lists() []string {
	p := result()
	hostLists(p)
	return readList(p.span(), 8, pointer.text)
}

//go:wasmimport namegate:policy/host@1.1.0 lookup-name
func hostLookupName(list uint32, name string) uint32

// LookupName tells what a list's most specific entry says of the name.
func LookupName(list int, name string) Listing { return Listing(hostLookupName(uint32(list), name)) }

//go:wasmimport namegate:policy/host@1.1.0 lookup-address
func hostLookupAddress(list, tag uint32, high, low uint64) bool

// LookupAddress tells whether a list holds the address.
func LookupAddress(list int, address netip.Addr) bool {
	tag, high, low := flattenAddress(address)
	return hostLookupAddress(uint32(list), tag, high, low)
}

//go:wasmimport namegate:policy/host@1.1.0 parse-name
func hostParseName(text string, result pointer)

// ParseName gives a name as a Query has it, from any spelling.
func ParseName(text string) (string, error) {
	p := result()
	if hostParseName(text, p); p.u8() != 0 {
		return "", errors.New((p + 4).text())
	}
	return (p + 4).text(), nil
}

//go:wasmimport namegate:policy/host@1.1.0 parse-type
func hostParseType(text string, result pointer)

// ParseType reads "AAAA", "TYPE65" or "65".
func ParseType(text string) (uint16, bool) {
	p := result()
	if hostParseType(text, p); p.u8() == 0 {
		return 0, false
	}
	return (p + 2).u16(), true
}

//go:wasmimport namegate:policy/host@1.1.0 parse-record
func hostParseRecord(text string, result pointer)

// ParseRecord reads one line of a zone file.
func ParseRecord(text string) (Record, error) {
	p := result()
	if hostParseRecord(text, p); p.u8() != 0 {
		return Record{}, errors.New((p + 4).text())
	}
	return (p + 4).record(), nil
}
