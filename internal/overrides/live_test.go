package overrides

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// startReplicas returns two copies of the changes that follow one bucket and share a clock.
func startReplicas(t *testing.T) (a, b *Live, clock *testenv.Clock) {
	t.Helper()
	server, clock := testenv.StartNATS(t), new(testenv.Clock)
	follow := func() *Live {
		env, err := role.Env{NATS: server.Connect(), Now: clock.Now}.WithDefaults()
		testenv.Must(t, err)
		live, err := Follow(t.Context(), env)
		testenv.Must(t, err)
		return live
	}
	return follow(), follow(), clock
}

const automaticAuthor = "subnet_surge"

// subnetBlock lasts for good if its length is zero.
func subnetBlock(subnet int, by string, length time.Duration) Change {
	block := Change{Kind: Block, Setting: Setting{IP: fmt.Sprintf("10.0.%d.0/24", subnet), Anonymous: true, By: by, Automatic: by == automaticAuthor}}
	if length > 0 {
		block.Until = testenv.Epoch.Add(length)
	}
	return block
}

func tierOf(tenant int) Change {
	return Change{Kind: Tier, Setting: Setting{Tenant: fmt.Sprint(tenant), Tier: "premium"}}
}

func TestAnAutomaticBlockNeverShortensAnother(t *testing.T) {
	t.Parallel()
	a, b, _ := startReplicas(t)
	for subnet, c := range []struct {
		operators time.Duration
		want      string
	}{{0, "eva"}, {2 * time.Hour, "eva"}, {time.Hour, "eva"}, {time.Minute, automaticAuthor}} {
		testenv.Must(t, a.Put(t.Context(), subnetBlock(subnet, "eva", c.operators)))
		block := subnetBlock(subnet, automaticAuthor, time.Hour)
		inForce, stored, err := b.PutAutomatic(t.Context(), block)
		testenv.Must(t, err)
		if inForce.By != c.want || stored != (c.want == automaticAuthor) || b.find(block.target(), testenv.Epoch).By != c.want {
			t.Errorf("against a block for %v: got %+v, stored %v", c.operators, inForce, stored)
		}
	}
}

// beforePublish runs a function just before each publish.
type beforePublish struct {
	jetstream.JetStream
	before func()
}

func (js beforePublish) PublishMsg(ctx context.Context, msg *nats.Msg, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	js.before()
	return js.JetStream.PublishMsg(ctx, msg, options...)
}

func TestAnOperatorsBlockSurvivesARaceWithAnAutomaticOne(t *testing.T) {
	t.Parallel()
	operators, _, _ := startReplicas(t)
	automatic := replicaOver(t, operators, beforePublish{operators.js, sync.OnceFunc(func() {
		testenv.Must(t, operators.Put(t.Context(), subnetBlock(1, "eva", 0)))
	})})
	inForce, stored, err := automatic.PutAutomatic(t.Context(), subnetBlock(1, automaticAuthor, time.Hour))
	if err != nil || stored || inForce.By != "eva" {
		t.Errorf("got %+v, stored %v, %v", inForce, stored, err)
	}
}

func TestASubnetCanBeBlockedAgainAfterItsBlockWasLifted(t *testing.T) {
	t.Parallel()
	a, b, _ := startReplicas(t)
	testenv.Must(t, a.Put(t.Context(), subnetBlock(1, "eva", 0)))
	_, err := b.Remove(t.Context(), subnetBlock(1, "", 0))
	testenv.Must(t, err)
	if _, stored, err := a.PutAutomatic(t.Context(), subnetBlock(1, automaticAuthor, time.Hour)); err != nil || !stored {
		t.Errorf("stored %v, %v", stored, err)
	}
}

func TestNoSortOfChangeCrowdsOutAnother(t *testing.T) {
	t.Parallel()
	live, _, _ := startReplicas(t)
	live.bounds = bounds{total: 5, reserved: 2}
	countAccepted := func(put func(i int) error) (accepted int) {
		for i := range 8 {
			err := put(i)
			if coded, ok := errors.AsType[*subjects.Error](err); err == nil {
				accepted++
			} else if !ok || coded.Code != subjects.TooLarge {
				t.Fatal(err)
			}
		}
		return accepted
	}
	automatic := countAccepted(func(i int) error {
		_, _, err := live.PutAutomatic(t.Context(), subnetBlock(i, automaticAuthor, time.Hour))
		return err
	})
	tiers := countAccepted(func(i int) error { return live.Put(t.Context(), tierOf(i)) })
	blocks := countAccepted(func(i int) error { return live.Put(t.Context(), subnetBlock(100+i, "eva", 0)) })
	if automatic != 2 || tiers != 5 || blocks != 2 {
		t.Errorf("accepted %d automatic blocks, %d tiers and %d operators' blocks", automatic, tiers, blocks)
	}
	testenv.Must(t, live.Put(t.Context(), tierOf(0))) // Replacing a change takes no more room.
}

func TestExpiredChangesAreDeletedFromTheBucket(t *testing.T) {
	t.Parallel()
	live, _, clock := startReplicas(t)
	short, long := subnetBlock(1, "eva", time.Minute), subnetBlock(2, "eva", time.Hour)
	testenv.Must(t, errors.Join(live.Put(t.Context(), short), live.Put(t.Context(), long)))
	clock.Advance(time.Minute)
	bucket := live.current.Load().bucket
	live.deleteExpired(t.Context(), bucket)
	_, shortErr := bucket.Get(t.Context(), short.key())
	_, longErr := bucket.Get(t.Context(), long.key())
	if !errors.Is(shortErr, jetstream.ErrKeyNotFound) || longErr != nil {
		t.Errorf("the expired change: %v; the other: %v", shortErr, longErr)
	}
}

// beforeLookup runs a function before each look at a stream.
type beforeLookup struct {
	jetstream.JetStream
	before func()
}

func (js beforeLookup) Stream(ctx context.Context, name string) (jetstream.Stream, error) {
	js.before()
	return js.JetStream.Stream(ctx, name)
}

func TestAWatchThatIsBehindIsGivenUpOnlyOnceItStops(t *testing.T) {
	t.Parallel()
	live, _, _ := startReplicas(t)
	for i := range 5 {
		testenv.Must(t, live.Put(t.Context(), tierOf(i)))
	}
	slow, lookups := &watch{created: live.current.Load().created}, 0
	observer := &Live{js: beforeLookup{live.js, func() {
		if lookups++; lookups == 1 {
			slow.seen.Add(1)
		}
	}}}
	observer.monitor(t.Context(), slow)
	if lookups < 2 {
		t.Error("the watch was given up while it was still moving")
	}
}

func TestAReplicaFollowsABucketThatWasMadeAgain(t *testing.T) {
	t.Parallel()
	a, b, _ := startReplicas(t)
	old, fresh := tierOf(1), tierOf(2)
	testenv.Must(t, a.Put(t.Context(), old))
	testenv.Must(t, a.js.DeleteKeyValue(t.Context(), BucketName))
	testenv.Eventually(t, "the old change to go", func() bool { return a.find(old.target(), testenv.Epoch) == nil })
	testenv.Must(t, a.Put(t.Context(), fresh))
	testenv.Eventually(t, "the new change to arrive", func() bool { return b.find(fresh.target(), testenv.Epoch) != nil })
}
