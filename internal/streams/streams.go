// Package streams creates JetStream streams and buckets, and brings them back when NATS loses them.
package streams

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// callTimeout bounds one JetStream API call. During an election a call gets no answer at all.
const callTimeout = 3 * time.Second

// Ensure returns the stream, creating it if it is missing. An existing stream keeps the settings
// an operator gave it, except that it gains replicas if it has too few.
func Ensure(ctx context.Context, js jetstream.JetStream, want jetstream.StreamConfig) (jetstream.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stream, err := js.Stream(ctx, want.Name)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		stream, err = js.CreateStream(ctx, want)
	case err == nil && stream.CachedInfo().Config.Replicas < want.Replicas:
		grown := stream.CachedInfo().Config
		grown.Replicas = want.Replicas
		stream, err = js.UpdateStream(ctx, grown)
	}
	if err != nil {
		return nil, fmt.Errorf("stream %s: %w", want.Name, err)
	}
	return stream, nil
}

// EnsureBucket is [Ensure] for a key-value bucket.
func EnsureBucket(ctx context.Context, js jetstream.JetStream, want jetstream.KeyValueConfig) (jetstream.KeyValue, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	bucket, err := js.KeyValue(ctx, want.Bucket)
	switch {
	case errors.Is(err, jetstream.ErrBucketNotFound):
		bucket, err = js.CreateKeyValue(ctx, want)
	case err == nil && want.Replicas > 1:
		_, err = Ensure(ctx, js, jetstream.StreamConfig{Name: "KV_" + want.Bucket, Replicas: want.Replicas})
	}
	if err != nil {
		return nil, fmt.Errorf("bucket %s: %w", want.Bucket, err)
	}
	return bucket, nil
}

// Retry calls attempt, with backoff, until it succeeds, ctx ends, or NATS rejects a setting, which
// no amount of waiting would mend.
func Retry(ctx context.Context, log *zap.Logger, attempt func() error) error {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(100*time.Millisecond),
		backoff.WithMaxInterval(2*time.Second),
		backoff.WithMaxElapsedTime(0),
	)
	return backoff.RetryNotify(func() error {
		err := attempt()
		if isBadSetting(err) {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(pauses, ctx), func(err error, _ time.Duration) {
		log.Warn("waiting for JetStream", zap.Error(err))
	})
}

func isBadSetting(err error) bool {
	const replicasNeedCluster, invalidConfig = 10074, 10052
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (api.ErrorCode == replicasNeedCluster || api.ErrorCode == invalidConfig)
}
