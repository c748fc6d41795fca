// Package namegate is the SDK for policies in Go. It follows policy.wit, which documents each type
// and function in full. It builds only with GOOS=wasip1 GOARCH=wasm, so tell your editor that.
package namegate

import "strings"

// Response codes.
const (
	NoError  = 0
	ServFail = 2
	NXDomain = 3
	Refused  = 5
)

// PoolFailed, among the Rcodes of Interests, asks to see the queries that no backend answered.
const PoolFailed = 65535

// Query is what a hook decides. Its Name is in lower case, with no final dot.
type Query struct {
	Name        string
	Type        uint16
	Class       uint16
	HeaderFlags uint16
	// 0 UDP, 1 TCP, 2 DoQ, 3 DoT, 4 DoH.
	Transport uint8
}

// Section is the part of a message that a record is in.
type Section uint8

// The sections.
const (
	AnswerSection Section = iota
	AuthoritySection
	AdditionalSection
)

// Record is a resource record. Its Data is in wire form, with no compression.
type Record struct {
	Section Section
	Name    string
	Type    uint16
	Class   uint16
	TTL     uint32
	Data    []byte
}

// Response is a reply, without its question and OPT.
type Response struct {
	Rcode   uint16
	Records []Record
}

// EDNS is what a query's OPT record says.
type EDNS struct {
	UDPSize  uint16
	DNSSECOK bool
	Options  []EDNSOption
}

// EDNSOption is one option of an OPT record.
type EDNSOption struct {
	Code uint16
	Data []byte
}

// Listing is what a list says of a name.
type Listing uint8

// The listings.
const (
	Absent Listing = iota
	Listed
	Excepted
)

// RPZAction is what a rule of an RPZ asks for.
type RPZAction uint8

// The actions. An entry of any other kind of list has NoAction.
const (
	NoAction RPZAction = iota
	RPZNXDomain
	RPZNoData
	RPZPassthru
	RPZDrop
	RPZTCPOnly
	RPZLocalData
)

// ListEntry is what a list holds for a name or an address. Its Value is empty if it has none.
type ListEntry struct {
	Listing Listing
	Value   string
	Action  RPZAction
}

// Pattern is a regular expression that the proxy runs.
type Pattern uint32

// Interests say which replies a response hook is shown: those that fit any of the three.
type Interests struct {
	Always bool
	Types  []uint16
	Rcodes []uint16
}

// Verdict is what a policy makes of a query.
type Verdict struct{ variant }

// ReplyVerdict is what a policy makes of a reply.
type ReplyVerdict struct{ variant }

// Pass leaves the query to the next policy, and then to its pool.
func Pass() Verdict { return Verdict{} }

// Pool makes this the query's pool, and goes on to the next policy.
func Pool(name string) Verdict { return Verdict{variant{1, name}} }

// Refuse ends the query with a code, and a reason that the client sees.
func Refuse(rcode uint16, reason string) Verdict { return Verdict{variant{2, refusal{rcode, reason}}} }

// Drop sends no reply.
func Drop() Verdict { return Verdict{variant{3, nil}} }

// Truncate makes a UDP client ask again over TCP.
func Truncate() Verdict { return Verdict{variant{4, nil}} }

// Answer ends the query with the policy's own records.
func Answer(response Response) Verdict { return Verdict{variant{5, response}} }

// KeepReply leaves the reply as it is.
func KeepReply() ReplyVerdict { return ReplyVerdict{} }

// ReplaceReply sends another reply.
func ReplaceReply(response Response) ReplyVerdict { return ReplyVerdict{variant{1, response}} }

// RefuseReply sends a code and a reason in place of the reply.
func RefuseReply(rcode uint16, reason string) ReplyVerdict {
	return ReplyVerdict{variant{2, refusal{rcode, reason}}}
}

// DropReply sends nothing.
func DropReply() ReplyVerdict { return ReplyVerdict{variant{3, nil}} }

// IsWithin tells whether name is zone, or lies below it. Both must be as ParseName gives them.
func IsWithin(name, zone string) bool {
	rest, found := strings.CutSuffix(name, zone)
	return zone == "." || found && (rest == "" || strings.HasSuffix(rest, "."))
}
