package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"

	"github.com/weir/weir/subjects"
)

// startReceiver stands in for the clubs' webhook receivers, on a free loopback port.
func startReceiver() *httptest.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /healthy", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("POST /flaky", func(w http.ResponseWriter, _ *http.Request) {
		if rand.N(4) == 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("POST /gone", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"error": "this subscription was deleted"}`, http.StatusGone)
	})
	mux.HandleFunc("POST /busy", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "3000")
		http.Error(w, "down for maintenance", http.StatusTooManyRequests)
	})
	return httptest.NewServer(mux)
}

func (p platform) outbound() []activity {
	return []activity{
		{perSecond: 2, do: p.webhooks("slovan", "/healthy", 1)},
		{perSecond: 1.0 / 120, do: p.webhooks("spartak", "/healthy", 190)}, // They take 114 s to leave.
		{perSecond: 1.0 / 30, do: p.webhooks("tatran", "/flaky", 25)},
		{perSecond: 1.0 / 40, do: p.webhooks("dukla", "/gone", 1)},
		{perSecond: 1.0 / 60, do: p.webhooks("slovan", "/busy", 10)},
		{perSecond: 1.0 / 10, do: p.broadcast},
	}
}

// webhooks hands over a burst at each turn.
func (p platform) webhooks(tenant, path string, burst int) func(context.Context, int) error {
	return func(ctx context.Context, turn int) error {
		// A tenant's ids must differ, also between its receivers.
		kind := "result"
		if path == "/busy" {
			kind = "invoice"
		}
		for i := range burst {
			_, err := p.hooks.Send(ctx, subjects.Webhook{
				Tenant: tenant, URL: p.receiver + path, ID: fmt.Sprint(kind, "-", turn*burst+i+1), Payload: []byte(`{"type": "match.result"}`),
			})
			if err != nil {
				return err
			}
		}
		return nil
	}
}

func (p platform) broadcast(ctx context.Context, _ int) error {
	fans := make([]string, 100)
	for i := range fans {
		fans[i] = fmt.Sprint("slovan-", i+1)
	}
	_, err := p.limits.Broadcast(ctx, subjects.Broadcast{
		Check:      subjects.Check{Service: "courier-mcp", Operation: "write", Tenant: "slovan", User: "slovan-press"},
		Recipients: fans, Payload: []byte(`{"text": "Training moves to 18:00"}`),
	})
	return err
}
