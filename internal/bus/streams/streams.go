// Package streams opens JetStream streams and buckets, and creates those that are missing.
package streams

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/retry"
)

// callTimeout bounds one JetStream API call. While a cluster elects a leader, a call gets no
// answer at all.
const callTimeout = 3 * time.Second

// fallbackMaxBytes bounds a stream or bucket that has no bound of its own, in an account that
// requires one. Elsewhere it stays unbounded, so that it reserves none of the account's storage.
const fallbackMaxBytes = 64 << 20

// handle is a JetStream that carries the budget of the streams that are created through it.
type handle struct {
	jetstream.JetStream
	budget Budget
}

// New is the one way to reach JetStream. Without a domain it reaches that of the connected server.
func New(nc *nats.Conn, domain string, budget Budget, options ...jetstream.JetStreamOpt) jetstream.JetStream {
	// The library fails only for an option that is out of range.
	js, _ := jetstream.New(nc, options...)
	if domain != "" {
		js, _ = jetstream.NewWithDomain(nc, domain, options...)
	}
	return handle{js, budget}
}

// NewPublisher returns the same JetStream with a window of asynchronous writes of its own, each of which
// fails after ackTimeout. The caller must call its CleanupPublisher.
func NewPublisher(js jetstream.JetStream, ackTimeout time.Duration) jetstream.JetStream {
	return New(js.Conn(), js.Options().Domain, budgetOf(js), jetstream.WithPublishAsyncTimeout(ackTimeout))
}

func budgetOf(js jetstream.JetStream) Budget {
	h, _ := js.(handle)
	return h.budget
}

// Ensure returns the stream, creating it if it is missing. An existing stream keeps the settings
// an operator gave it, except that it gains replicas if it has too few.
func Ensure(ctx context.Context, js jetstream.JetStream, want jetstream.StreamConfig) (jetstream.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stream, err := js.Stream(ctx, want.Name)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		err = createSized(ctx, js, want.Name, &want.MaxBytes, func() (err error) {
			stream, err = js.CreateStream(ctx, want)
			return err
		})
	case err == nil && stream.CachedInfo().Config.Replicas < want.Replicas:
		grown := stream.CachedInfo().Config
		grown.Replicas, want.MaxBytes = want.Replicas, grown.MaxBytes
		stream, err = js.UpdateStream(ctx, grown)
	}
	if err != nil {
		return nil, fmt.Errorf("stream %s: %w", want.Name, explain(err, js.Conn(), want.Name, want.MaxBytes, want.Replicas))
	}
	return stream, nil
}

// EnsureBucket is [Ensure] for a key-value bucket.
func EnsureBucket(ctx context.Context, js jetstream.JetStream, want jetstream.KeyValueConfig) (jetstream.KeyValue, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	streamName := "KV_" + want.Bucket
	bucket, err := js.KeyValue(ctx, want.Bucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		err = createSized(ctx, js, streamName, &want.MaxBytes, func() (err error) {
			bucket, err = js.CreateKeyValue(ctx, want)
			return err
		})
	} else if err == nil && want.Replicas > 1 {
		if _, err := Ensure(ctx, js, jetstream.StreamConfig{Name: streamName, Replicas: want.Replicas}); err != nil {
			return nil, err
		}
	}
	if err != nil {
		return nil, fmt.Errorf("bucket %s: %w", want.Bucket, explain(err, js.Conn(), streamName, want.MaxBytes, want.Replicas))
	}
	return bucket, nil
}

// KeySubject is where a key is written, for a write that the bucket's own methods cannot make. A leaf node
// passes it on to another domain only under that domain's prefix.
func KeySubject(js jetstream.JetStream, bucket, key string) string {
	return InDomain(js.Options().Domain, "$KV."+bucket+"."+key)
}

// InDomain returns the form in which a subject is sent to reach the JetStream of a domain, which may be "".
func InDomain(domain, subject string) string {
	call, isAPI := strings.CutPrefix(subject, jetstream.DefaultAPIPrefix)
	if domain == "" || (!isAPI && !strings.HasPrefix(subject, "$KV.")) {
		return subject
	}
	return "$JS." + domain + ".API." + call
}

// createSized fits *maxBytes to the budget and to what the account requires, and calls
// create, which reads it.
func createSized(ctx context.Context, js jetstream.JetStream, name string, maxBytes *int64, create func() error) (err error) {
	if *maxBytes, err = sizeFor(ctx, js, name, *maxBytes); err != nil {
		return err
	}
	if err := create(); !hasCode(err, codeMaxBytesRequired) {
		return err
	}
	if *maxBytes, err = sizeFor(ctx, js, name, fallbackMaxBytes); err != nil {
		return err
	}
	return create()
}

var retryPolicy = retry.Policy{First: 100 * time.Millisecond, Longest: 2 * time.Second}

// Retry calls attempt, with backoff, until it succeeds, ctx ends, or NATS rejects a setting, which
// no amount of waiting would mend. A lack of storage or of a permission is waited out, since an
// operator can grant those while Weir runs.
func Retry(ctx context.Context, log *zap.Logger, attempt func() error) error {
	return retryPolicy.Do(ctx, func() error {
		err := attempt()
		if hasCode(err, codeReplicasNeedCluster, codeInvalidConfig) {
			return retry.Permanent(err)
		}
		return err
	}, func(err error) {
		log.Warn("waiting for JetStream", zap.Error(err))
	})
}
