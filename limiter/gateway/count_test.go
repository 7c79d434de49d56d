package gateway_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
	"github.com/weir/weir/subjects"
)

func TestARequestThatIsRefusedBecauseItsAnswerWasLostCostsNothing(t *testing.T) {
	t.Parallel()
	for name, route := range map[string]struct{ keys, unit string }{
		"count": {"count: {served: [2xx]}", "served"},
		"llm":   {"llm: true", "tokens"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// The gateway has a NATS of its own, from which requests are passed on and no answer comes back.
			apart := testenv.StartNATS(t).Connect()
			requests := make(chan *nats.Msg, 64)
			_, err := apart.ChanSubscribe("ratelimit.v1.>", requests)
			testenv.Must(t, err)
			d := deploy(t, `
rules: [{name: plan, per: [tenant], unit: `+route.unit+`, algorithm: fixed_window, limit: 9000/month}]
gateway:
  on_unreachable: closed
  routes: [{path: /v1/, fields: {tenant: header.X-Tenant}, `+route.keys+`}]`,
				nil, func(cfg *gateway.Config) { cfg.NATS, cfg.Bounds.Check = apart, 100*time.Millisecond })
			passOneOn := func() (used int64) {
				select {
				case request := <-requests:
					if request.Reply != "" {
						_, err := d.nc.RequestMsg(&nats.Msg{Subject: request.Subject, Header: request.Header, Data: request.Data}, testenv.Patience)
						testenv.Must(t, err)
					}
				default:
				}
				reply, err := rpc.Call[subjects.UsageReply](t.Context(), d.nc, subjects.UsageSubject, subjects.Check{Tenant: "acme"})
				testenv.Must(t, err)
				return reply.Usage[0].Used
			}

			const call = `{"model": "m", "max_tokens": 50, "messages": [{"role": "user", "content": "hi"}]}`
			send(t, "POST", d.proxy+"/v1/chat/completions", call, asJSON, "X-Tenant: acme").expect(503)
			testenv.Eventually(t, "the charge", func() bool { return passOneOn() > 0 })
			testenv.Eventually(t, "the refund", func() bool { return passOneOn() == 0 })
		})
	}
}
