package webhook_test

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

// startWeir runs the outbound role and a receiver for the example, which has no testing.T.
func startWeir() (natsURL, receiverURL string, stop func()) {
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	dir, err := os.MkdirTemp("", "weir-example")
	must(err)
	server, err := broker.Start(broker.Config{Listen: "127.0.0.1:0", Dir: dir, Logger: zap.NewNop()})
	must(err)
	nc, err := nats.Connect(server.URL())
	must(err)
	receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() {
		stopped <- outbound.Run(ctx, outbound.Config{Env: role.Env{NATS: nc, Policy: []byte("outbound: {allow_networks: [127.0.0.1]}\nextends: platform")}})
	}()
	return server.URL(), receiver.URL, func() {
		cancel()
		must(<-stopped)
		receiver.Close()
		nc.Close()
		server.Stop()
		must(os.RemoveAll(dir))
	}
}

func TestSendRepeatsOnlyWhatIsUnavailableAndUnderOneID(t *testing.T) {
	nc, ids := testenv.StartNATS(t).Connect(), make(chan string, 10)
	hook := subjects.Webhook{Tenant: "a", URL: "https://example.com", Body: "x"}
	if _, err := (webhook.Publisher{NATS: nc, Patience: -1}).Send(t.Context(), hook); !errors.Is(err, nats.ErrNoResponders) {
		t.Fatalf("without Weir: %v", err)
	}
	_, err := nc.Subscribe(subjects.WebhookSendSubject, func(msg *nats.Msg) {
		var got subjects.Webhook
		_ = json.Unmarshal(msg.Data, &got)
		code := subjects.Unavailable
		if ids <- got.ID; len(ids) >= 2 {
			code = subjects.QueueFull
		}
		rpc.Reply(msg, nil, rpc.Errorf(code, "no"))
	})
	testenv.Must(t, err)
	queued, err := webhook.Publisher{NATS: nc}.Send(t.Context(), hook)
	if err == nil || err.Error() != "queue_full: no" || len(ids) != 2 || queued.ID == "" || <-ids != queued.ID || <-ids != queued.ID {
		t.Fatalf("%+v, %v", queued, err)
	}
}

func TestSendRefusesWhatCannotTravel(t *testing.T) {
	publisher := webhook.Publisher{NATS: testenv.StartNATS(t).Connect()}
	for want, hook := range map[string]subjects.Webhook{
		"bad_request: body":    {Body: "\xff"},
		"bad_request: payload": {Payload: []byte(`1,"tenant":"other"`)},
		"too_large":            {Body: strings.Repeat("x", 2<<20)},
	} {
		if _, err := publisher.Send(t.Context(), hook); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestGuideShowsTheExample(t *testing.T) {
	guide, err := os.ReadFile("../../docs/guides/webhook-dispatcher.md")
	testenv.Must(t, err)
	example, err := os.ReadFile("example_test.go")
	testenv.Must(t, err)
	tidy := func(code []byte) string { return strings.Join(strings.Fields(string(code)), " ") }
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(guide, -1)
	if len(blocks) == 0 {
		t.Fatal("the guide has no Go code")
	}
	for _, block := range blocks {
		if !strings.Contains(tidy(example), tidy(block[1])) {
			t.Errorf("the example lacks:\n%s", block[1])
		}
	}
}
