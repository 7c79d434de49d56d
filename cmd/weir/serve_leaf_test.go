package main

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestEveryRoleWorksOnALeafNodeThroughItsHubsDomain(t *testing.T) {
	t.Parallel()
	leaf, hub := testenv.StartLeafNode(t, "hub")
	service := serve(t, app.Host{}, "--policy", secretFile(t, everyStream), "--nats", leaf.URL, "--nats-domain=hub")
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", leaf.URL, "--nats-domain=hub")...) }
	awaitReservations(t, hub.URL, everyStream)

	on("block", "--user=ada").expect(t, 0)
	on("grant", "acme", "calls", "5").expect(t, 0)
	on("alerts", "silence", "token_hits").expect(t, 0)
	on("check", "api", "--user=ada").expect(t, exitRefused)
	_, err := rpc.Call[json.RawMessage](t.Context(), leaf.Connect(), subjects.AdminPrefix+"block.set",
		overrides.Request{Setting: overrides.Setting{IP: "192.0.2.0/24", Automatic: true}, For: "1h"})
	testenv.Must(t, err)
	testenv.Eventually(t, "the audit record", func() bool { return strings.Contains(on("audit", "--action=blocked").out, "person=ada") })

	var followed strings.Builder
	testenv.Eventually(t, "the record, read from the stream", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		run(ctx, []string{"audit", "--follow", "--since=1h", "--nats", leaf.URL, "--nats-domain=hub"}, terminal{&followed, &followed})
		return strings.Contains(followed.String(), "person=ada")
	})
	if ready := fetch(t, service.HTTP+"/ready"); ready != "ready\n" {
		t.Errorf("/ready says %s", ready)
	}
	weir(t, "status", "--nats", leaf.URL, "--nats-domain=$JS.hub.API").expect(t, exitError, "must be one word")
	weir(t, "serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data", t.TempDir(), "--nats-domain=hub").expect(t, exitError, "the embedded NATS has no domain")
}
