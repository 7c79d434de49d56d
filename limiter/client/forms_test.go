package client

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// BenchmarkForms times all that the client and the limiter do to send a check that asks for headers, and its decision.
func BenchmarkForms(b *testing.B) {
	asked := subjects.Check{
		Resource: "mcp.tool.get_person", Service: "registry-mcp", Operation: "read", User: "u1234", Tenant: "t12", IP: "10.0.4.210",
		Scopes: []string{"registry.read", "activity.read"}, Headers: true,
	}
	decided := subjects.Decision{Allowed: true, Rule: "reads", Resource: asked.Resource, Limit: 600, Remaining: 599, Reset: 1_700_000_060}
	now := time.Unix(1_700_000_000, 0)
	for name, write := range map[string]func() (request, reply []byte){
		"compact": func() (request, reply []byte) {
			reply, _ = compact.AppendDecision(make([]byte, 0, 128), &decided, compact.HeaderFacts{Wanted: true, Window: time.Minute, Now: now.Unix()})
			return compact.AppendCheck(make([]byte, 0, 128), &asked), reply
		},
		"json": func() (request, reply []byte) {
			whole := decided
			whole.Headers = advice.Headers(&whole, advice.Quota{Window: time.Minute}, now)
			request, _ = json.Marshal(&asked)
			reply, _ = whole.MarshalJSON()
			return request, reply
		},
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				request, reply := write()
				parsed, err := check.ParseAnyForm(request)
				if err != nil || readDecision(reply, new(subjects.Decision)) != nil {
					b.Fatal("a message cannot be read")
				}
				parsed.Recycle()
			}
		})
	}
}
