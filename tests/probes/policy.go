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
	namegate.Export(func(probe probe) (namegate.Policy, error) { return probe, nil })
}

var garbage []byte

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
