package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

func TestBroadcastBecomesOneWebhookForEachRecipient(t *testing.T) {
	server, requests := testenv.StartNATS(t), make(chan string, 10)
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- fmt.Sprintf("%s %s", r.RequestURI, body)
	}))
	t.Cleanup(receiver.Close)
	nc := server.Connect()
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: nc, Ready: ready}})
	})
	for _, run := range []func(context.Context, outbound.Config) error{outbound.Run, outbound.RunBroadcast} {
		testenv.Run(t, func(ctx context.Context, ready func()) error {
			return run(ctx, outbound.Config{Env: role.Env{NATS: nc, Policy: []byte("extends: platform\noutbound: {allow_networks: [127.0.0.1]}"), Ready: ready}})
		})
	}
	_, err := rpc.Call[subjects.Decision](t.Context(), nc, subjects.BroadcastSubject, subjects.Broadcast{
		Check:      subjects.Check{Resource: "broadcast.send", User: "coach", Tenant: "slovan", ID: "b1"},
		Recipients: []string{"ana", "b/c d"}, Payload: []byte(`"goal"`),
	})
	testenv.Must(t, err)

	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return run(ctx, server.URL, receiver.URL+"/{tenant}/{recipient}")
	})
	for _, want := range []string{
		`/slovan/ana {"broadcast":"b1","tenant":"slovan","recipient":"ana","payload":"goal"}`,
		`/slovan/b%2Fc%20d {"broadcast":"b1","tenant":"slovan","recipient":"b/c d","payload":"goal"}`,
	} {
		select {
		case got := <-requests:
			if got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		case <-time.After(testenv.Patience):
			t.Fatal("no webhook came")
		}
	}
}
