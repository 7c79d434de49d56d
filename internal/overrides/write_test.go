package overrides

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// faultyPublish lets a test decide the fate of each write. Send passes it on to NATS.
type faultyPublish struct {
	jetstream.JetStream
	fate func(subject string, send func() (*jetstream.PubAck, error)) (*jetstream.PubAck, error)
}

func (js faultyPublish) PublishMsg(ctx context.Context, msg *nats.Msg, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	return js.fate(msg.Subject, func() (*jetstream.PubAck, error) { return js.JetStream.PublishMsg(ctx, msg, options...) })
}

// replicaOver returns a further replica, which reaches the bucket through js.
func replicaOver(t *testing.T, like *Live, js jetstream.JetStream) *Live {
	t.Helper()
	live := &Live{cfg: like.cfg, bounds: defaultBounds, js: js}
	testenv.Must(t, live.load(t.Context()))
	go live.follow(t.Context(), live.current.Load())
	return live
}

func quotaPolicy(t *testing.T) *policy.Policy {
	t.Helper()
	p, err := policy.Parse([]byte("tiers: {premium: {}}\nrules: [{name: calls, per: tenant, algorithm: fixed_window, limit: 1000/month}]"))
	testenv.Must(t, err)
	return p
}

// The limiter audits each change that succeeds and is no duplicate, so that is what these must report.
func TestAWriteThatIsNotAnsweredHappensOnceAndSucceeds(t *testing.T) {
	t.Parallel()
	for _, reachesNATS := range []bool{true, false} {
		other, _, _ := startReplicas(t)
		var giveUp context.CancelFunc
		live := replicaOver(t, other, faultyPublish{other.js, func(_ string, send func() (*jetstream.PubAck, error)) (*jetstream.PubAck, error) {
			if giveUp == nil {
				return send()
			}
			if reachesNATS {
				_, _ = send()
			}
			giveUp()
			giveUp = nil
			return nil, context.DeadlineExceeded
		}})
		unanswered := func() (ctx context.Context) {
			ctx, giveUp = context.WithCancel(t.Context())
			return ctx
		}
		for i, id := range []string{"", "order-1"} {
			granted, err := live.Grant(unanswered(), quotaPolicy(t), GrantRequest{Tenant: "acme", Rule: "calls", Amount: policy.Amount{Count: 50}, ID: id})
			if err != nil || granted.Duplicate || granted.Granted != int64(50*(i+1)) {
				t.Errorf("the grant with the id %q: %+v, %v", id, granted, err)
			}
		}
		if _, stored, err := live.PutAutomatic(unanswered(), subnetBlock(1, automaticAuthor, time.Hour)); err != nil || !stored {
			t.Errorf("the automatic block: stored %v, %v", stored, err)
		}
		for _, change := range []Change{subnetBlock(2, "eva", 0), tierOf(1)} {
			if err := live.Put(unanswered(), change); err != nil || live.find(change.target(), testenv.Epoch) == nil {
				t.Errorf("setting a %s: %v", change.Kind, err)
			}
			if removed, err := live.Remove(unanswered(), change); err != nil || removed != change || live.find(change.target(), testenv.Epoch) != nil {
				t.Errorf("removing a %s: %+v, %v", change.Kind, removed, err)
			}
		}
	}
}

func TestATierAndItsCycleDayChangeTogetherOrNotAtAll(t *testing.T) {
	t.Parallel()
	healthy, _, _ := startReplicas(t)
	p := quotaPolicy(t)
	testenv.Must(t, healthy.NoteCycleDays(t.Context(), p))
	failingFor := func(kind Kind) *Live {
		return replicaOver(t, healthy, faultyPublish{healthy.js, func(subject string, send func() (*jetstream.PubAck, error)) (*jetstream.PubAck, error) {
			if strings.Contains(subject, "."+string(kind)+".") {
				return nil, jetstream.ErrNoStreamResponse
			}
			return send()
		}})
	}
	expect := func(tier string, day int) {
		t.Helper()
		testenv.Must(t, healthy.catchUp(t.Context()))
		testenv.Eventually(t, "the tier and the day", func() bool {
			return healthy.Tier(p, "1", testenv.Epoch) == tier && healthy.Cycle(p, "1").Day == day
		})
	}
	noTiers, noCycles, change := failingFor(Tier), failingFor(cycle), tierOf(1)
	change.CycleDay = 17
	if noTiers.Put(t.Context(), change) == nil {
		t.Error("a change that was not stored succeeded")
	}
	expect("", 1)
	testenv.Must(t, noCycles.Put(t.Context(), change))
	testenv.Must(t, noCycles.Put(t.Context(), tierOf(1))) // A tier without a day keeps the one that is on its way.
	expect("premium", 17)
	if _, err := noTiers.Remove(t.Context(), change); err == nil {
		t.Error("a removal that was not stored succeeded")
	}
	expect("premium", 17)
	removed, err := noCycles.Remove(t.Context(), change)
	if err != nil || removed != change {
		t.Errorf("removed %+v, %v", removed, err)
	}
	healthy.deleteExpired(t.Context(), healthy.current.Load().bucket)
	expect("", 1)
}

func TestABlockOnAKeyHoldsAsTheGatewayCountsItToo(t *testing.T) {
	t.Parallel()
	live, _, _ := startReplicas(t)
	block, err := Request{Token: "acme-1"}.Change(Block, quotaPolicy(t), testenv.Epoch)
	testenv.Must(t, err)
	testenv.Must(t, live.Put(t.Context(), block))
	for key, want := range map[string]bool{"acme-1": true, check.KeyDigest("acme-1"): true, "acme-2": false, check.KeyDigest("acme-2"): false} {
		if _, blocked := live.Blocked(&check.Request{Check: subjects.Check{APIKey: key}}, testenv.Epoch); blocked != want {
			t.Errorf("%s: blocked is %v", key, blocked)
		}
	}
}
