// Uses each part of the Go SDK, and of WASI. The name's first label says which.
package main

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"time"

	"policy/namegate"
)

type probe struct{}

func init() {
	namegate.Export(func(probe probe) (namegate.Policy, error) {
		var err error
		_, patternError = namegate.CompilePattern("(")
		pattern, err = namegate.CompilePattern("^contract")
		return probe, err
	})
}

var (
	garbage      []byte
	pattern      namegate.Pattern
	patternError error
)

func (probe) Pools() []string { return []string{"other"} }

func (probe) OnQuery(query namegate.Query) namegate.Verdict {
	switch label, _, _ := strings.Cut(query.Name, "."); label {
	case "pool":
		return namegate.Pool("other")
	case "drop":
		return namegate.Drop()
	case "truncate":
		return namegate.Truncate()
	case "panic":
		panic("asked to")
	case "garbage":
		garbage = make([]byte, 20_000)
	case "wasi":
		fmt.Println("printed", time.Now().Year() > 2020, rand.Uint64() != rand.Uint64())
	case "outside":
		_, err := os.ReadFile("cases.toml")
		fmt.Println("outside", len(os.Environ()), err != nil)
	case "query":
		team, _ := namegate.Label("team")
		pool, _ := namegate.DefaultPool()
		name, qtype := namegate.ClientQuestion()
		namegate.Log(fmt.Sprintln(query, team, namegate.Client(), namegate.Asked(), pool, name, qtype,
			namegate.IsSigned(), namegate.IsFollowUp()))
	case "edns":
		edns, _ := namegate.QueryEDNS()
		record, _ := namegate.ParseRecord(fmt.Sprintf("%s TXT \"%v\"", query.Name, edns))
		return namegate.Answer(namegate.Response{Records: []namegate.Record{record}})
	case "state":
		namegate.MetricAdd("seen", 1)
		qtype, _ := namegate.ParseType("AAAA")
		_, err := namegate.ParseName("a..b")
		has := func(text string) bool { return namegate.LookupAddress(0, netip.MustParseAddr(text)) }
		namegate.Log(fmt.Sprintln(namegate.CounterAdd("key", 2, time.Hour), qtype, err != nil, namegate.Lists(),
			namegate.LookupName(0, "x.ads.example"), has("10.0.0.1"), has("2001:db8::1"), has("::1")))
	case "contract":
		namegate.SetTag("plan", "free")
		namegate.Block("key", time.Minute, "flood")
		tag, _ := namegate.Tag("plan")
		reason, _ := namegate.BlockReason("key")
		namegate.Log(fmt.Sprintln(tag, reason, pattern.Matches(query.Name), pattern.Matches("other")))
	case "bucket":
		take := func() bool { return namegate.TakeToken("bucket", 1, time.Hour, 1) }
		first, second := take(), take()
		namegate.CounterClear("bucket")
		_, hasFailed := namegate.PoolFailure()
		namegate.Log(fmt.Sprintln(first, second, take(), namegate.PoolIsDown("absent"), hasFailed, patternError != nil))
	case "entries":
		name, _ := namegate.FindName(0, "x.ads.example")
		address, _ := namegate.FindAddress(0, netip.MustParseAddr("10.0.0.1"))
		_, isFound := namegate.FindName(0, "other.example")
		rule, _ := namegate.FindName(1, query.Name)
		namegate.Log(fmt.Sprintln(name, address, isFound, rule.Action == namegate.RPZLocalData))
		return namegate.Answer(namegate.Response{Records: namegate.LocalData(1, query.Name, query.Type)})
	case "options":
		namegate.SetQueryOption(65001, []byte{0xff})
		namegate.RemoveQueryOption(65002)
		namegate.SetReplyOption(65003, []byte{0xfe})
		namegate.RemoveReplyOption(65004)
		namegate.SetExtendedError(17, "filtered")
		namegate.SkipCache()
		namegate.NoteReason("it has options")
	case "long":
		return namegate.Refuse(namegate.Refused, "\xff"+strings.Repeat("x", 200_000))
	case "ask":
		if reply, ok := namegate.Ask("target.test", query.Type, "other"); ok {
			reply.Records[0].Name = query.Name
			return namegate.Answer(reply)
		}
	}
	return namegate.Pass()
}

func (probe) Interests() namegate.Interests { return namegate.Interests{Types: []uint16{28, 1}} }

func (probe) OnResponse(query namegate.Query, response namegate.Response) namegate.ReplyVerdict {
	if query.Name != "ttl.test" {
		return namegate.KeepReply()
	}
	for i := range response.Records {
		response.Records[i].TTL = 30
	}
	return namegate.ReplaceReply(response)
}

func (probe) OnJoined(_ namegate.Query, response namegate.Response, pools []string) namegate.ReplyVerdict {
	return namegate.RefuseReply(namegate.Refused, fmt.Sprint(len(response.Records), pools))
}

func main() {}
