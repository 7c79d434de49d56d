package main

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

const smallDiskBytes = 16 << 20

// onSmallDisk runs test with a folder that is a file system of smallDiskBytes. To mount one without
// privileges, it runs the calling test again in a process that has namespaces of its own.
func onSmallDisk(t *testing.T, test func(dir string)) {
	const marker = "WEIR_TEST_IN_NAMESPACE"
	if os.Getenv(marker) != "" {
		dir := t.TempDir()
		if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=16m"); err != nil {
			t.Skip("mounting is not permitted: ", err)
		}
		t.Cleanup(func() { testenv.Must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
		test(dir)
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), marker+"=1")
	child.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	output, err := child.CombinedOutput()
	if child.ProcessState == nil || strings.Contains(string(output), "--- SKIP") {
		t.Skipf("a small file system is not permitted here: %v\n%s", err, output)
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestTheServiceRecoversFromAFullDisk(t *testing.T) {
	t.Parallel()
	onSmallDisk(t, func(dir string) {
		var delivered sync.Map
		receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { delivered.Store(r.URL.Path, true) }))
		t.Cleanup(receiver.Close)
		service := serve(t, app.Host{}, "--data", filepath.Join(dir, "data"), "--roles=limiter,outbound",
			"--policy", policyFile(t, "extends: platform\noutbound: {allow_networks: [127.0.0.1/32]}"))
		nc := testenv.Connect(t, service.NATS)
		send := func(path string) error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			payload := []byte(`"` + strings.Repeat("x", 64<<10) + `"`)
			_, err := webhook.Publisher{NATS: nc}.Send(ctx, subjects.Webhook{Tenant: "slovan", ID: path[1:], URL: receiver.URL + path, Payload: payload})
			return err
		}
		// A paused tenant keeps the queue from emptying. If the disk fills under an empty queue, NATS takes
		// all of the machine's memory, as docs/webhook-operations.md says. This test does not cover that.
		weir(t, "limit", "set", "bohemians", "webhooks", "0/minute", "--nats", service.NATS).expect(t, 0)
		testenv.Eventually(t, "the paused tenant's webhook to be accepted", func() bool {
			_, err := webhook.Publisher{NATS: nc}.Send(t.Context(), subjects.Webhook{Tenant: "bohemians", ID: "held", URL: receiver.URL + "/held", Payload: []byte("{}")})
			return err == nil
		})
		// Webhooks leave at an even pace, so the later ones are still queued when the disk fills.
		accepted := []string{"/first", "/second", "/third"}
		for _, path := range accepted {
			testenv.Eventually(t, "a webhook to be accepted", func() bool { return send(path) == nil })
		}
		weir(t, "tier", "set", "slovan", "premium", "--nats", service.NATS).expect(t, 0)

		filler := filepath.Join(dir, "filler")
		if err := os.WriteFile(filler, make([]byte, smallDiskBytes), 0o600); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("the disk did not fill: %v", err)
		}
		if send("/resent") == nil {
			t.Error("a webhook was accepted on a full disk")
		}
		awaitReadiness(t, service.HTTP+"/ready", http.StatusServiceUnavailable, "outbound: the embedded NATS cannot write", "no space left")
		awaitReadiness(t, service.HTTP+"/ready?role=limiter", http.StatusOK)
		weir(t, "check", "r", "--nats", service.NATS).expect(t, 0, "allowed")

		testenv.Must(t, os.Remove(filler))
		awaitReadiness(t, service.HTTP+"/ready", http.StatusOK)
		testenv.Eventually(t, "the refused webhook to be accepted", func() bool { return send("/resent") == nil })
		for _, path := range append(accepted, "/resent") {
			testenv.Eventually(t, "the delivery of "+path, func() bool { _, ok := delivered.Load(path); return ok })
		}
		weir(t, "tier", "set", "sparta", "premium", "--nats", service.NATS).expect(t, 0)
		weir(t, "tier", "list", "--nats", service.NATS).expect(t, 0, "slovan", "sparta")
		if reconnects := nc.Stats().Reconnects; reconnects > 0 {
			t.Errorf("a caller had to reconnect %d times", reconnects)
		}
	})
}
