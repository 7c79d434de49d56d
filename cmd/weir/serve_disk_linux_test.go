package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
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

const (
	smallDiskBytes = 32 << 20
	// maxResident is the memory that a full disk must never take Weir past.
	maxResident = 1 << 30
)

// onSmallDisk runs test with a folder that is a file system of smallDiskBytes. To mount one without
// privileges, it runs the calling test again in a process that has namespaces of its own.
func onSmallDisk(t *testing.T, test func(dir string)) {
	const marker = "WEIR_TEST_IN_NAMESPACE"
	if os.Getenv(marker) != "" {
		dir := t.TempDir()
		if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", smallDiskBytes)); err != nil {
			t.Skip("mounting is not permitted: ", err)
		}
		capMemory(t)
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
	t.Logf("%s", output)
}

// memoryOf reads one figure of a process's memory in bytes, or 0 if the process has ended.
func memoryOf(pid int, figure string) (bytes uint64) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, line, _ := strings.Cut(string(status), figure+":")
	_, _ = fmt.Sscan(line, &bytes)
	return bytes << 10
}

// capMemory has the kernel refuse this process and its children much more memory than it has, so that a failing
// test cannot take the machine's.
func capMemory(t *testing.T) {
	most := memoryOf(os.Getpid(), "VmData") + 2*maxResident
	testenv.Must(t, syscall.Setrlimit(syscall.RLIMIT_DATA, &syscall.Rlimit{Cur: most, Max: most}))
}

// fill takes all of the disk's room but so many bytes, and returns the file that has it.
func fill(t *testing.T, dir string, leave int64) string {
	file, err := os.Create(filepath.Join(dir, "filler"))
	testenv.Must(t, err)
	defer file.Close()
	var disk syscall.Statfs_t
	testenv.Must(t, syscall.Statfs(dir, &disk))
	if _, err := file.Write(make([]byte, int64(disk.Bavail)*disk.Bsize-leave)); !errors.Is(err, syscall.ENOSPC) {
		testenv.Must(t, err)
	}
	return file.Name()
}

func TestANearlyFullDiskCostsOnlyWrites(t *testing.T) {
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
		// Webhooks leave at an even pace, so the later ones are still queued when the disk fills.
		accepted := []string{"/first", "/second", "/third"}
		for _, path := range accepted {
			testenv.Eventually(t, "a webhook to be accepted", func() bool { return send(path) == nil })
		}
		weir(t, "tier", "set", "slovan", "premium", "--nats", service.NATS).expect(t, 0)

		filler := fill(t, dir, smallDiskBytes/16)
		awaitReadiness(t, service.HTTP+"/ready", http.StatusServiceUnavailable, "outbound: the embedded NATS cannot write", "no space left")
		if send("/resent") == nil {
			t.Error("a webhook was accepted on a nearly full disk")
		}
		weir(t, "webhook", "queues", "--nats", service.NATS).expect(t, 0)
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

const serveMarker = "WEIR_TEST_SERVE"

// TestServeInAProcessOfItsOwn is the other side of [serveApart].
func TestServeInAProcessOfItsOwn(t *testing.T) {
	flags := os.Getenv(serveMarker)
	if flags == "" {
		t.Skip("only other tests run this")
	}
	serve(t, app.Host{}, strings.Split(flags, "\n")...)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// serveApart runs Weir in another process, and fails the test if that ends early or passes maxResident. The
// restart of JetStream has a data race within NATS, which this also keeps from the test's own race detector.
func serveApart(t *testing.T, flags ...string) {
	child := exec.Command(os.Args[0], "-test.run=^TestServeInAProcessOfItsOwn$")
	child.Env = append(os.Environ(), serveMarker+"="+strings.Join(flags, "\n"), "TMPDIR="+t.TempDir())
	_, err := child.StdinPipe() // It ends with this process.
	testenv.Must(t, err)
	testenv.Must(t, child.Start())
	var watching sync.WaitGroup
	watching.Go(func() {
		var peak uint64
		for ; t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
			if peak = memoryOf(child.Process.Pid, "VmHWM"); peak == 0 || peak > maxResident {
				t.Errorf("Weir has ended, or has taken too much memory: %d MiB", peak>>20)
				break
			}
		}
		t.Logf("at most %d MiB", peak>>20)
		_ = child.Process.Kill()
		_ = child.Wait()
	})
	t.Cleanup(watching.Wait)
}

// The disk fills at once, past any floor, while webhooks are being sent. WEIR_TEST_DISK_FILLS says how many times.
func TestADiskThatFillsAtAnyMomentTakesNoMemoryAndLosesNothing(t *testing.T) {
	t.Parallel()
	onSmallDisk(t, func(dir string) {
		var delivered sync.Map
		receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { delivered.Store(r.URL.Path, true) }))
		t.Cleanup(receiver.Close)
		natsAddress, httpAddress := testenv.FreeAddress(t), testenv.FreeAddress(t)
		serveApart(t, "--data", filepath.Join(dir, "data"), "--roles=limiter,outbound", "--listen", natsAddress, "--http", httpAddress, "--policy",
			policyFile(t, "extends: platform\noutbound: {allow_networks: [127.0.0.1/32], queues: {webhooks: {rate: 200/second}}}"))
		awaitReadiness(t, "http://"+httpAddress+"/ready", http.StatusOK)
		publisher := webhook.Publisher{NATS: testenv.Connect(t, "nats://"+natsAddress), Patience: -1}

		fills, err := strconv.Atoi(cmp.Or(os.Getenv("WEIR_TEST_DISK_FILLS"), "1"))
		testenv.Must(t, err)
		for seed := range uint64(fills) {
			random, accepted := rand.New(rand.NewPCG(seed, 0)), []string{}
			send := func() bool {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				path := fmt.Sprint("/", random.Uint64())
				_, err := publisher.Send(ctx, subjects.Webhook{Tenant: "a", URL: receiver.URL + path, Body: strings.Repeat("x", 20<<10+random.IntN(100<<10))})
				if err == nil {
					accepted = append(accepted, path)
				}
				return err == nil
			}
			// Every other time the queue is empty, which is when NATS counts all of its numbers as lost.
			for range seed % 2 * random.Uint64N(40) {
				send()
			}
			filler := fill(t, dir, random.Int64N(16<<10))
			testenv.Eventually(t, "a webhook to be refused", func() bool { return !send() })
			time.Sleep(time.Duration(random.Int64N(int64(seed%3+1) * int64(time.Second))))

			testenv.Must(t, os.Remove(filler))
			testenv.Eventually(t, "a webhook to be accepted", send)
			for _, path := range accepted {
				testenv.Eventually(t, fmt.Sprint("a delivery after fill ", seed), func() bool { _, ok := delivered.Load(path); return ok })
			}
			awaitReadiness(t, "http://"+httpAddress+"/ready", http.StatusOK)
		}
	})
}
