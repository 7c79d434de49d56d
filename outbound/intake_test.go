package outbound_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

// pausedQueues is a format for two queues that send nothing. Its argument is their max_pending.
const pausedQueues = "queues: {webhooks: {rate: 0/minute, max_pending: %d}, payments: {rate: 0/second, max_pending: %[1]d}}"

// sendUntilFull sends until the queue is full, and returns how many it took.
func (s *testbed) sendUntilFull(hook subjects.Webhook) (taken int) {
	s.t.Helper()
	for ; taken < 1000; taken++ {
		if _, err := s.try(hook); code(err) == subjects.QueueFull {
			return taken
		} else if err != nil {
			s.t.Fatal(err)
		}
	}
	s.t.Fatal("the queue never filled")
	return taken
}

func TestMalformedWebhookIsRefusedAndTheNextIsDelivered(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker()
	for _, bad := range []string{`{"tenant":`, `{"tenant":"a","url":"ftp://x","body":"x"}`} {
		msg, err := s.nc.Request(subjects.WebhookSendSubject, []byte(bad), testenv.Patience)
		testenv.Must(t, err)
		if reply := decoded[struct{ Error subjects.Error }](t, msg.Data); reply.Error.Code != subjects.BadRequest {
			t.Errorf("%s got %s", bad, msg.Data)
		}
	}
	queued := must[subjects.Queued](s, subjects.WebhookSendSubject, map[string]any{"tenant": 7, "url": rec.URL, "body": "x"})
	expectEqual(t, "delivered", ids(rec.await(1)), []string{queued.ID})
	s.awaitCounts(admin.Counts{})
}

func TestSameTenantAndIDIsADuplicateEvenAfterDelivery(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fastQueue)
	hook := subjects.Webhook{Tenant: "a.b", ID: "c", URL: rec.URL}
	expectEqual(t, "first", s.send(hook), subjects.Queued{ID: "c"})
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "again", s.send(hook), subjects.Queued{ID: "c", Duplicate: true})
	for _, other := range [][2]string{{"a", "b.c"}, {"a", "c"}, {"a.b", "c\r\nd"}} {
		hook.Tenant, hook.ID = other[0], other[1]
		expectEqual(t, "another's", s.send(hook), subjects.Queued{ID: hook.ID})
	}
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "requests", rec.count(), 4)
}

func TestNATSRestartKeepsTheIDsOfWaitingWebhooks(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fmt.Sprintf(pausedQueues, 10))
	hook := subjects.Webhook{Tenant: "a", ID: "1", URL: rec.URL}
	s.send(hook)
	s.server.Stop()
	s.server.Start()
	expectEqual(t, "duplicate", s.send(hook).Duplicate, true)
}

func TestFullQueueRefusesAndDropsNothing(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fmt.Sprintf(pausedQueues, 3))
	hook := subjects.Webhook{Tenant: "a", URL: rec.URL}
	sent := s.sendMany(hook, "m", 3)
	hook.ID = "late"
	if _, err := s.try(hook); code(err) != subjects.QueueFull {
		t.Fatalf("the fourth got %v", err)
	}
	expectEqual(t, "a repeat is a duplicate", s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m0"}).Duplicate, true)
	expectEqual(t, "another tenant's room", s.sendUntilFull(subjects.Webhook{Tenant: "b", URL: rec.URL}), 3)
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, Queue: "payments"})
	expectEqual(t, "room in a shared bucket", s.sendUntilFull(subjects.Webhook{Tenant: "b", URL: rec.URL, Queue: "payments"}), 2)

	s.setRate("a", "1/second")
	expectOrder(t, rec.await(3), sent)
	expectEqual(t, "the refused id is not remembered", s.send(hook).Duplicate, false)
}

func TestLoweringMaxPendingDeletesNothing(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	w := s.startWorker(fmt.Sprintf(pausedQueues, 5))
	hook := subjects.Webhook{Tenant: "a", URL: rec.URL}
	s.sendMany(hook, "m", 5)
	w.stop()

	updates := make(chan []byte, 1)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fmt.Sprintf(pausedQueues, 2)), PolicyUpdates: updates}})
	expectEqual(t, "room above the new cap", s.sendUntilFull(hook), 0)
	expectEqual(t, "a repeat is a duplicate", s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m4"}).Duplicate, true)
	expectEqual(t, "another tenant's room", s.sendUntilFull(subjects.Webhook{Tenant: "b", URL: rec.URL}), 2)
	expectEqual(t, "stored", s.queues().Total.Pending, 7)

	updates <- policyWith(fmt.Sprintf(pausedQueues, 8))
	taken := 0
	testenv.Eventually(t, "the raised cap", func() bool { taken += s.sendUntilFull(hook); return taken >= 3 })
	expectEqual(t, "room under the raised cap", taken+s.sendUntilFull(hook), 3)
}

func TestPipelinedWebhooksAreStoredInOrder(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fmt.Sprintf(pausedQueues, 1000))
	for i := range 300 {
		data, _ := json.Marshal(subjects.Webhook{Tenant: "a", URL: rec.URL, Body: fmt.Sprint("#", i)})
		testenv.Must(t, s.nc.Publish(subjects.WebhookSendSubject, data))
	}
	for i, msg := range s.read("WEIR_WEBHOOKS_webhooks", "ratelimit.v1.internal.webhook.pending.webhooks.a", 300) {
		if data := string(msg.Data()); !strings.HasPrefix(data, `1 {"queue":"webhooks","tenant":"a",`) || !strings.HasSuffix(data, fmt.Sprint("}\n#", i)) {
			t.Fatalf("message %d is %q", i, data)
		}
	}
}

func TestUnreadableStoredMessageHoldsUpNothing(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fastQueue)
	_, err := s.js.Publish(t.Context(), "ratelimit.v1.internal.webhook.pending.webhooks.a", []byte("2 {}"), jetstream.WithRetryAttempts(0))
	testenv.Must(t, err)
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
	rec.await(1)
	s.awaitCounts(admin.Counts{Pending: 1})
}
