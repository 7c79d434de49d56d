// Package loadgen measures how fast something answers Weir's standard workload.
package loadgen

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/netip"
	"strconv"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// Workload is a stream of checks that each carry an address, a user and a tenant. Each check's identity
// is drawn at random, since a fixed order would find its counters next to each other in Redis's memory.
type Workload struct {
	Resource, Service, Operation string
	Identities, Tenants          int
	// Tokens, unless it is 0, is an amount that each check reserves under an id of its own.
	Tokens int64
	// InOrder takes the identities in turn instead, so that a run can visit every one.
	InOrder bool
}

var (
	// Standard meets the three gates of the bench preset.
	Standard = Workload{Resource: "bench.call", Identities: 10_000, Tenants: 100}
	// Flood is refused by a fourth gate of that preset.
	Flood = Workload{Resource: "bench.flood", Identities: 100, Tenants: 100}
	// Platform meets six gates of the platform preset, and has enough tenants to stay within their limits.
	Platform = Workload{
		Resource: "mcp.tool.get_person", Service: "registry-mcp", Operation: "read", Identities: 10_000, Tenants: 1000, Tokens: 10,
	}
)

// InFlight is how many checks of the standard workload wait for an answer at once.
const InFlight = 256

// Check is the workload's nth check.
func (w Workload) Check(n int) subjects.Check {
	identity := rand.IntN(w.Identities)
	if w.InOrder {
		identity = n % w.Identities
	}
	// The three names share one allocation, because the load takes its time from what it measures.
	var scratch [64]byte
	text := netip.AddrFrom4([4]byte{10, byte(identity >> 16), byte(identity >> 8), byte(identity)}).AppendTo(scratch[:0])
	userAt := len(text)
	text = strconv.AppendInt(append(text, 'u'), int64(identity), 10)
	tenantAt := len(text)
	names := string(strconv.AppendInt(append(text, 't'), int64(identity%w.Tenants), 10))
	check := subjects.Check{
		Resource: w.Resource, Service: w.Service, Operation: w.Operation,
		IP: names[:userAt], User: names[userAt:tenantAt], Tenant: names[tenantAt:],
	}
	if w.Tokens > 0 {
		check.ID, check.Units = strconv.FormatUint(rand.Uint64(), 16), map[string]int64{"tokens": w.Tokens}
	}
	return check
}

// Outcome is what became of one check.
type Outcome int

// The outcomes.
const (
	Allowed Outcome = iota
	Refused
	Degraded
	Failed
	outcomes
)

// Target answers a check.
type Target func(context.Context, subjects.Check) Outcome

// Request sends each check as one NATS request. It does as little as it can with the JSON, since it
// shares the machine with what it measures.
func Request(nc *nats.Conn, subject string) Target {
	return func(ctx context.Context, c subjects.Check) Outcome {
		request := `{"resource":"` + c.Resource + `","ip":"` + c.IP + `","user":"` + c.User + `","tenant":"` + c.Tenant + `"`
		if c.ID != "" {
			request += `,"service":"` + c.Service + `","operation":"` + c.Operation + `","id":"` + c.ID +
				`","units":{"tokens":` + strconv.FormatInt(c.Units["tokens"], 10) + `}`
		}
		reply, err := nc.RequestWithContext(ctx, subject, []byte(request+"}"))
		switch {
		case err != nil, bytes.HasPrefix(reply.Data, []byte(`{"error"`)):
			return Failed
		case bytes.Contains(reply.Data, []byte(`"degraded":true`)):
			return Degraded
		case bytes.HasPrefix(reply.Data, []byte(`{"allowed":false`)):
			return Refused
		}
		return Allowed
	}
}

// Client sends checks through the Go client, which shares a message among those that are waiting.
func Client(c *client.Client) Target {
	return func(ctx context.Context, check subjects.Check) Outcome {
		decision, err := c.Check(ctx, check)
		if err != nil {
			return Failed
		}
		return OutcomeOf(decision)
	}
}

// OutcomeOf says what became of a check that was answered.
func OutcomeOf(decision subjects.Decision) Outcome {
	switch {
	case decision.Degraded:
		return Degraded
	case !decision.Allowed:
		return Refused
	}
	return Allowed
}

// Echo answers every request on a subject with a short fixed reply: the least that a service can do.
func Echo(nc *nats.Conn, subject string) error {
	reply := []byte(`{"allowed":true}`)
	_, err := nc.QueueSubscribe(subject, "echo", func(msg *nats.Msg) {
		_ = msg.Respond(reply) // A lost reply shows as a failure in the measurement.
	})
	if err != nil {
		return err
	}
	return nc.Flush()
}
