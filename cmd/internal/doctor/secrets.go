package doctor

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/secretkey"
)

const signingSecrets Topic = "Signing secrets"

// EmbeddedSecretsKey judges --secrets-key for a process with the embedded NATS. Only the key's form can
// be judged, because the doctor does not start that NATS.
func EmbeddedSecretsKey(keys []string) Finding {
	if _, err := secretkey.NewKeyring(keys); err != nil {
		return signingSecrets.Failure("Weir would not start: %v", err)
	}
	return signingSecrets.NotChecked("the key cannot be tried on the secrets of the embedded NATS").MendBy("while Weir runs, give its address as --nats")
}

// checkSecretsKey makes the check that the outbound role makes when it starts.
func (n NATS) checkSecretsKey(ctx context.Context, probe *probe) Finding {
	keyring, err := secretkey.NewKeyring(n.SecretsKeys)
	if err != nil {
		return signingSecrets.Failure("Weir would not start: %v", err)
	}
	info, err := probe.streamInfo(ctx, streams.WebhookSecrets.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) || (err == nil && info.State.Msgs == 0) {
		return signingSecrets.OK("none is stored yet")
	}
	if err == nil {
		err = keyring.Check(info.State, func(seq uint64) (*jetstream.RawStreamMsg, error) {
			return probe.streamMessage(ctx, streams.WebhookSecrets.Name, seq)
		})
	}
	switch {
	case errors.Is(err, secretkey.ErrWrongKey):
		return signingSecrets.Failure("Weir would not start: %v", err).MendBy("add the key that encrypted them to --secrets-key")
	case err != nil:
		return signingSecrets.NotChecked("they could not be read: %v", err)
	}
	return signingSecrets.OK("can be read")
}
