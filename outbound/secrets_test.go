package outbound_test

import (
	"bytes"
	"strings"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

func TestSecretsSurviveEncryptionAndAChangeOfKey(t *testing.T) {
	const oldKey, newKey = "the old key, for tests", "the new key, for tests"
	s, rec := newTestbed(t), newReceiver(t, nil)
	w := s.startWorker()
	restart := func(keys ...string) {
		w.stop()
		w = s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith()}, SecretsKeys: keys})
	}
	secretOf := func(tenant string) string {
		return must[admin.Secret](s, admin.ShowSecret.Subject, admin.SecretRequest{Tenant: tenant}).Secret
	}
	encrypt := func() int {
		return must[admin.Encrypted](s, admin.EncryptSecrets.Subject, admin.EncryptRequest{}).Encrypted
	}
	stream, err := s.js.Stream(t.Context(), "WEIR_WEBHOOK_SECRETS")
	testenv.Must(t, err)
	isReadable := func(tenant, secret string) bool {
		msg, err := stream.GetLastMsgForSubject(t.Context(), "ratelimit.v1.internal.webhook.secret."+tenant)
		testenv.Must(t, err)
		return !bytes.HasPrefix(msg.Data, []byte("2 ")) || bytes.Contains(msg.Data, []byte(strings.TrimPrefix(secret, "whsec_")))
	}

	a := secretOf("a")
	_, err = ask[admin.Encrypted](s, admin.EncryptSecrets.Subject, admin.EncryptRequest{})
	expectEqual(t, "encrypting without a key", code(err), subjects.BadRequest)
	restart(oldKey)
	b := secretOf("b")
	expectEqual(t, "readable at first", []bool{isReadable("a", a), isReadable("b", b)}, []bool{true, false})
	expectEqual(t, "encrypted", []int{encrypt(), encrypt()}, []int{1, 0})
	expectEqual(t, "readable afterwards", isReadable("a", a), false)

	for _, wrong := range [][]string{nil, {newKey}, {"short"}} {
		if err := outbound.Run(t.Context(), outbound.Config{Env: role.Env{NATS: s.nc}, SecretsKeys: wrong}); err == nil || !strings.Contains(err.Error(), "--secrets-key") {
			t.Errorf("with the keys %q: %v", wrong, err)
		}
	}
	restart(newKey, oldKey)
	expectEqual(t, "encrypted under the new key", encrypt(), 2)
	restart(newKey + "\n")
	expectEqual(t, "secrets", []string{secretOf("a"), secretOf("b")}, []string{a, b})
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
	verifier, err := standardwebhooks.NewWebhook(a)
	testenv.Must(t, err)
	arrived := rec.await(1)[0]
	testenv.Must(t, verifier.Verify(arrived.body, arrived.request.Header))
}

func TestARotationFailsWhileAWorkerHasNotConfirmedIt(t *testing.T) {
	s := newTestbed(t)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fastQueue)}})
	frozen, err := s.nc.SubscribeSync(rpc.InternalPrefix + "webhook.rotated.frozen")
	testenv.Must(t, err)
	_, err = s.nc.Request(rpc.InternalPrefix+"webhook.lease.worker.frozen", []byte("{}"), testenv.Patience)
	testenv.Must(t, err)
	rotation := admin.SecretRequest{Tenant: "a", Rotate: true, Grace: "0"}
	if _, err := admin.ShowSecret.Call(t.Context(), admin.Over(s.nc), rotation); err == nil || !strings.Contains(err.Error(), "frozen has not confirmed") {
		t.Errorf("got %v", err)
	}
	testenv.Must(t, frozen.Unsubscribe())
	_, err = admin.ShowSecret.Call(t.Context(), admin.Over(s.nc), rotation)
	testenv.Must(t, err)
}
