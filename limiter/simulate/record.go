package simulate

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
)

const (
	// fetchInterval is how often the replicas are asked for what they have recorded.
	fetchInterval = 100 * time.Millisecond
	// lastPartsTimeout is how long the end of a recording waits for a replica that sends nothing.
	lastPartsTimeout = 3 * time.Second
)

// RecordConfig is what [Record] needs.
type RecordConfig struct {
	NATS *nats.Conn
	// For is how long to record. Zero means until the context ends.
	For time.Duration
	Out *bufio.Writer
	// Timeout is how long to wait for the first replica.
	Timeout time.Duration
	// Started is called once the recording has begun.
	Started func()
}

// Recording says how complete a recording is.
type Recording struct {
	Calls, Dropped int64
	// Gaps describes, in a sentence each, losses whose size is unknown.
	Gaps []string
}

type recorder struct {
	RecordConfig
	inbox    *nats.Subscription
	replicas map[string]*recordedReplica
	calls    int64
}

// recordedReplica is what the recorder knows of one replica.
type recordedReplica struct {
	// seen counts the calls of its present recording, and seenBefore those of any that expired.
	seen, seenBefore int64
	stopped          bool
	gap              string
}

// Record writes what the limiters are asked, a line each, until its time is up or ctx ends.
func Record(ctx context.Context, cfg RecordConfig) (Recording, error) {
	inbox, err := cfg.NATS.SubscribeSync(cfg.NATS.NewInbox())
	if err != nil {
		return Recording{}, err
	}
	defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	r := &recorder{RecordConfig: cfg, inbox: inbox, replicas: map[string]*recordedReplica{}}
	if err := r.start(ctx); err != nil {
		return Recording{}, err
	}
	// One interval gives the other replicas time to start, and to become known.
	if err := r.fetch(); err != nil {
		return Recording{}, err
	}
	cfg.Started()
	if cfg.For > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cfg.For)
		defer cancel()
	}
	// A replica that gives its status but no recording is of an earlier release, or lacks a permission.
	running := make(chan []admin.LimiterStatus, 1)
	go func() {
		asking, cancel := context.WithTimeout(ctx, lastPartsTimeout)
		defer cancel()
		statuses, _ := admin.ShowLimiters.Gather(asking, admin.Over(cfg.NATS)) // They serve only for a warning.
		running <- statuses
	}()
	for ctx.Err() == nil {
		if err := r.fetch(); err != nil {
			return Recording{}, err
		}
	}
	if err := r.stop(); err != nil {
		return Recording{}, err
	}
	return r.result(<-running), nil
}

func (r *recorder) ask(request admin.Record) error {
	text, _ := json.Marshal(request) // A boolean always encodes.
	return r.NATS.PublishRequest(admin.RecordCalls.Subject, r.inbox.Subject, text)
}

// start returns once some replica is recording.
func (r *recorder) start(ctx context.Context) error {
	if err := r.ask(admin.Record{}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	msg, err := r.inbox.NextMsgWithContext(ctx)
	if err != nil {
		return err
	}
	part, err := r.write(msg)
	if part.Refusal != "" {
		return fmt.Errorf("replica %s cannot record: %s", part.Replica, part.Refusal)
	}
	return err
}

// fetch writes what arrives for one interval. It asks for more only when nothing is left to write, so
// that if the output is slow, calls are dropped in the replicas and do not pile up in NATS.
func (r *recorder) fetch() error {
	for deadline := time.Now().Add(fetchInterval); ; {
		received, err := r.receive(max(time.Until(deadline), time.Millisecond))
		if err != nil {
			return err
		}
		if waiting, _, _ := r.inbox.Pending(); !received || (waiting == 0 && time.Now().After(deadline)) {
			break
		}
	}
	if err := r.Out.Flush(); err != nil {
		return err
	}
	return r.ask(admin.Record{})
}

// stop writes each replica's last part.
func (r *recorder) stop() error {
	err := r.ask(admin.Record{Stop: true})
	for received := true; err == nil && received && !r.allStopped(); {
		received, err = r.receive(lastPartsTimeout)
	}
	return errors.Join(err, r.Out.Flush())
}

func (r *recorder) allStopped() bool {
	for _, replica := range r.replicas {
		if !replica.stopped {
			return false
		}
	}
	return true
}

// receive writes the next part, and says whether it is worth waiting for another.
func (r *recorder) receive(timeout time.Duration) (bool, error) {
	msg, err := r.inbox.NextMsg(timeout)
	switch {
	case errors.Is(err, nats.ErrTimeout):
		return false, nil
	case errors.Is(err, nats.ErrNoResponders), errors.Is(err, nats.ErrSlowConsumer):
		return true, nil // The limiters may be restarting. Whatever was lost shows in the result.
	case err != nil:
		return false, err
	}
	_, err = r.write(msg)
	return true, err
}

func (r *recorder) write(msg *nats.Msg) (part admin.Recorded, err error) {
	if err := json.Unmarshal(msg.Data, &part); err != nil || part.Replica == "" {
		return part, err // An error reply names no replica. Its calls are counted as dropped.
	}
	replica, known := r.replicas[part.Replica]
	if !known {
		replica = new(recordedReplica)
		r.replicas[part.Replica] = replica
	}
	switch {
	case part.Refusal != "":
		replica.gap = "did not record, since " + part.Refusal
	case part.Started && known && replica.gap == "":
		replica.gap = fmt.Sprintf("paused, since the recorder did not ask for %s; calls of that time are missing", admin.RecordingLifetime)
	}
	if part.Started {
		replica.seenBefore += replica.seen
	}
	replica.seen, replica.stopped = part.Seen, part.Stopped
	for _, line := range part.Lines {
		_, _ = r.Out.Write(line) // An error shows when the output is flushed.
		_ = r.Out.WriteByte('\n')
	}
	r.calls += int64(len(part.Lines))
	return part, nil
}

func (r *recorder) result(running []admin.LimiterStatus) Recording {
	for _, status := range running {
		if r.replicas[status.Replica] == nil {
			r.replicas[status.Replica] = &recordedReplica{
				gap: "did not record; it is of an earlier release, or NATS does not let it subscribe to " + admin.RecordCalls.Subject,
			}
		}
	}
	result := Recording{Calls: r.calls, Dropped: -r.calls}
	for _, name := range slices.Sorted(maps.Keys(r.replicas)) {
		replica := r.replicas[name]
		result.Dropped += replica.seenBefore + replica.seen
		if replica.gap == "" && !replica.stopped {
			replica.gap = "stopped answering, so its last calls may be missing"
		}
		if replica.gap != "" {
			result.Gaps = append(result.Gaps, "replica "+name+" "+replica.gap)
		}
	}
	return result
}
