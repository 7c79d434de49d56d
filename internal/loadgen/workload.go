// Package loadgen measures how fast something answers Weir's standard workload.
package loadgen

import (
	"bytes"
	"context"
	"net/netip"
	"strconv"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// Workload is a stream of checks that each carry an address, a user and a tenant.
type Workload struct {
	Resource   string
	Identities int
	Tenants    int
}

// Standard meets the three gates of the bench preset, and Flood is refused by a fourth.
var (
	Standard = Workload{Resource: "bench.call", Identities: 10_000, Tenants: 100}
	Flood    = Workload{Resource: "bench.flood", Identities: 100, Tenants: 100}
)

// InFlight is how many checks of the standard workload wait for an answer at once.
const InFlight = 256

// Check is the workload's nth check.
func (w Workload) Check(n int) subjects.Check {
	identity := n % w.Identities
	return subjects.Check{
		Resource: w.Resource,
		IP:       netip.AddrFrom4([4]byte{10, byte(identity >> 16), byte(identity >> 8), byte(identity)}).String(),
		User:     "u" + strconv.Itoa(identity),
		Tenant:   "t" + strconv.Itoa(identity%w.Tenants),
	}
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
		request := `{"resource":"` + c.Resource + `","ip":"` + c.IP + `","user":"` + c.User + `","tenant":"` + c.Tenant + `"}`
		reply, err := nc.RequestWithContext(ctx, subject, []byte(request))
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
		switch {
		case err != nil:
			return Failed
		case decision.Degraded:
			return Degraded
		case !decision.Allowed:
			return Refused
		}
		return Allowed
	}
}

// Echo answers every request on a subject with the request itself: the least that a service can do.
func Echo(nc *nats.Conn, subject string) error {
	_, err := nc.QueueSubscribe(subject, "echo", func(msg *nats.Msg) {
		_ = msg.Respond(msg.Data) // A lost reply shows as a failure in the measurement.
	})
	if err != nil {
		return err
	}
	return nc.Flush()
}
