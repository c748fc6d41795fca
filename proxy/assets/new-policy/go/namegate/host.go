package namegate

// What the host offers. For the time and for random numbers, use time and math/rand.

import (
	"errors"
	"net/netip"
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

// PoolIsDown tells whether none of a granted pool's backends passes its health checks.
//
//go:wasmimport namegate:policy/host@1.1.0 pool-is-down
func PoolIsDown(pool string) bool

//go:wasmimport namegate:policy/host@1.1.0 pool-failure
func hostPoolFailure(result pointer)

// PoolFailure tells a response hook that asked for PoolFailed how the pool failed, if it did.
func PoolFailure() (string, bool) {
	p := result()
	hostPoolFailure(p)
	return p.optionalText()
}

//go:wasmimport namegate:policy/host@1.1.0 tag
func hostTag(key string, result pointer)

// Tag gives what an earlier hook or policy set for this query, if any did.
func Tag(key string) (string, bool) {
	p := result()
	hostTag(key, p)
	return p.optionalText()
}

// SetTag attaches a value to the query. It gives false if there is no room.
//
//go:wasmimport namegate:policy/host@1.1.0 set-tag
func SetTag(key, value string) bool

//go:wasmimport namegate:policy/host@1.1.0 set-query-option
func hostSetQueryOption(code uint32, hasData bool, data string) bool

// SetQueryOption replaces an EDNS option in the query that the pool gets, if that is allowed.
func SetQueryOption(code uint16, data []byte) bool {
	return hostSetQueryOption(uint32(code), true, string(data))
}

// RemoveQueryOption takes an EDNS option out of the query that the pool gets, if that is allowed.
func RemoveQueryOption(code uint16) bool { return hostSetQueryOption(uint32(code), false, "") }

//go:wasmimport namegate:policy/host@1.1.0 set-reply-option
func hostSetReplyOption(code uint32, hasData bool, data string) bool

// SetReplyOption replaces an EDNS option in the reply, if that is allowed.
func SetReplyOption(code uint16, data []byte) bool {
	return hostSetReplyOption(uint32(code), true, string(data))
}

// RemoveReplyOption takes an EDNS option out of the reply, if that is allowed.
func RemoveReplyOption(code uint16) bool { return hostSetReplyOption(uint32(code), false, "") }

//go:wasmimport namegate:policy/host@1.1.0 set-extended-error
func hostSetExtendedError(code uint32, text string) bool

// SetExtendedError gives the reply this Extended DNS Error, if that is allowed.
func SetExtendedError(code uint16, text string) bool {
	return hostSetExtendedError(uint32(code), cut(text))
}

// SkipCache sends the query to a backend, and keeps its reply out of the cache.
//
//go:wasmimport namegate:policy/host@1.1.0 skip-cache
func SkipCache()

//go:wasmimport namegate:policy/host@1.1.0 block
func hostBlock(key string, durationMs uint32, reason string) bool

// Block makes BlockReason give the reason for a while, on all workers. It gives false if the key is
// over 128 bytes, or if there is no room.
func Block(key string, duration time.Duration, reason string) bool {
	return hostBlock(key, milliseconds(duration), cut(reason))
}

//go:wasmimport namegate:policy/host@1.1.0 block-reason
func hostBlockReason(key string, result pointer)

// BlockReason tells why the key is blocked, if it is.
func BlockReason(key string) (string, bool) {
	p := result()
	hostBlockReason(key, p)
	return p.optionalText()
}

//go:wasmimport namegate:policy/host@1.1.0 counter-add
func hostCounterAdd(key string, amount uint64, windowMs uint32) uint64

// CounterAdd adds to a counter that all workers share, and gives its value.
func CounterAdd(key string, amount uint64, window time.Duration) uint64 {
	return hostCounterAdd(key, amount, milliseconds(window))
}

//go:wasmimport namegate:policy/host@1.1.0 take-token
func hostTakeToken(key string, tokens uint64, windowMs uint32, burst uint64) bool

// TakeToken takes one from a bucket that holds burst tokens, and gains tokens over each window. It
// tells whether there was one.
func TakeToken(key string, tokens uint64, window time.Duration, burst uint64) bool {
	return hostTakeToken(key, tokens, milliseconds(window), burst)
}

// CounterClear makes a counter 0, or a bucket full.
//
//go:wasmimport namegate:policy/host@1.1.0 counter-clear
func CounterClear(key string)

// MetricAdd adds to namegate_policy_events_total.
//
//go:wasmimport namegate:policy/host@1.1.0 metric-add
func MetricAdd(name string, amount uint64)

//go:wasmimport namegate:policy/host@1.1.0 log
func hostLog(message string)

// Log writes a line to the proxy's log. A long one is cut.
func Log(message string) { hostLog(cut(message)) }

//go:wasmimport namegate:policy/host@1.1.0 note-reason
func hostNoteReason(reason string)

// NoteReason says why this call decides as it does, for explain and for a shadow's log.
func NoteReason(reason string) { hostNoteReason(cut(reason)) }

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

//go:wasmimport namegate:policy/host@1.1.0 find-name
func hostFindName(list uint32, name string, result pointer)

// FindName gives the entry by which LookupName decides, if there is one.
func FindName(list int, name string) (ListEntry, bool) {
	p := result()
	hostFindName(uint32(list), name, p)
	return p.optionalEntry()
}

//go:wasmimport namegate:policy/host@1.1.0 find-address
func hostFindAddress(list, tag uint32, high, low uint64, result pointer)

// FindAddress gives the entry of the longest prefix that holds the address, if there is one.
func FindAddress(list int, address netip.Addr) (ListEntry, bool) {
	tag, high, low := flattenAddress(address)
	p := result()
	hostFindAddress(uint32(list), tag, high, low, p)
	return p.optionalEntry()
}

//go:wasmimport namegate:policy/host@1.1.0 local-data
func hostLocalData(list uint32, name string, qtype uint32, result pointer)

// LocalData gives the answer that an RPZ's own records give to this question.
func LocalData(list int, name string, qtype uint16) []Record {
	p := result()
	hostLocalData(uint32(list), name, uint32(qtype), p)
	return readList(p.span(), recordSize, pointer.record)
}

//go:wasmimport namegate:policy/host@1.1.0 compile-pattern
func hostCompilePattern(pattern string, result pointer)

// CompilePattern has the proxy compile a regular expression. Call it only from the function that
// Export is given.
func CompilePattern(pattern string) (Pattern, error) {
	p := result()
	if hostCompilePattern(pattern, p); p.u8() != 0 {
		return 0, errors.New((p + 4).text())
	}
	return Pattern((p + 4).u32()), nil
}

//go:wasmimport namegate:policy/host@1.1.0 matches-pattern
func hostMatchesPattern(pattern uint32, text string) bool

// Matches tells whether the pattern matches anywhere in the text.
func (pattern Pattern) Matches(text string) bool { return hostMatchesPattern(uint32(pattern), text) }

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
