package rig

import (
	"io"
	"maps"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/testenv"
)

func TestAScheduleIsRepeatableAndItsFaultsOverlapOnlyOnDifferentParts(t *testing.T) {
	type pair struct {
		kind history.FaultKind
		part string
	}
	seen := map[pair]bool{}
	for seed := range uint64(50) {
		faults := Schedule(seed, time.Minute)
		if !slices.Equal(faults, Schedule(seed, time.Minute)) || slices.Equal(faults, Schedule(seed+1, time.Minute)) {
			t.Fatalf("seed %d does not decide its schedule", seed)
		}
		overlaps := 0
		for i, fault := range faults {
			seen[pair{fault.Kind, fault.Part}] = true
			if fault.To <= fault.From || fault.To > time.Minute {
				t.Errorf("seed %d: %v is not within the duration", seed, fault)
			}
			for _, earlier := range faults[:i] {
				if earlier.Overlaps(fault.Span) {
					overlaps++
					if earlier.Part == fault.Part {
						t.Errorf("seed %d: %v overlaps %v", seed, earlier, fault)
					}
				}
			}
		}
		if overlaps == 0 {
			t.Errorf("seed %d has no faults that overlap", seed)
		}
	}
	if want := 4 * len(slices.Concat(weirNames, natsNames, redisNames, sentinelNames)); len(seen) != want {
		t.Errorf("the seeds have %d pairs of a fault and a part, want all %d", len(seen), want)
	}
}

func TestRigsAndTestsSideBySideShareNoPort(t *testing.T) {
	taken := map[string]bool{}
	for range 200 {
		taken[testenv.FreeAddress(t)] = true
	}
	for range 10 {
		n := newNetwork()
		defer n.close()
		for range 50 {
			port, err := n.freePort()
			testenv.Must(t, err)
			if taken[loopback(port)] {
				t.Fatalf("port %d was given twice", port)
			}
			taken[loopback(port)] = true
		}
	}
}

func TestARelayHoldsBackOnlyTheCallerThatIsCutOff(t *testing.T) {
	n := newNetwork()
	defer n.close()
	address, err := n.newEndpoint("nats1")
	testenv.Must(t, err)
	server, err := net.Listen("tcp", loopback(address.direct))
	testenv.Must(t, err)
	defer server.Close()
	// greet connects through the relay, sends a name, and returns the server's end of the connection.
	greet := func(name string) net.Conn {
		caller, err := net.Dial("tcp", loopback(address.relayed))
		testenv.Must(t, err)
		t.Cleanup(func() { caller.Close() })
		_, err = caller.Write([]byte(name))
		testenv.Must(t, err)
		conn, err := server.Accept()
		testenv.Must(t, err)
		t.Cleanup(func() { conn.Close() })
		testenv.Eventually(t, "the relay to read the name", func() bool {
			n.mu.Lock()
			defer n.mu.Unlock()
			return slices.ContainsFunc(slices.Collect(maps.Keys(n.links)), func(l *link) bool { return l.caller == name })
		})
		return conn
	}
	expect := func(conn net.Conn, want string) {
		t.Helper()
		if got, _ := io.ReadAll(io.LimitReader(conn, int64(len("weir1")))); string(got) != want {
			t.Errorf("the server read %q, want %q", got, want)
		}
	}

	n.cutOff("weir1")
	n.cutOff("weir2")
	severed, stalled := greet("weir1"), greet("weir2")
	expect(greet("weir3"), "weir3")
	n.closeConnections("weir1")
	expect(severed, "")
	n.rejoin("weir2")
	expect(stalled, "weir2")
}

func TestAFrozenProcessIsKilledAndOnlyAnUnplannedEndIsACrash(t *testing.T) {
	crashes := 0
	p := &process{dir: t.TempDir(), command: []string{"sleep", "60"}, crashed: func(error) { crashes++ }}
	testenv.Must(t, p.start())
	p.freeze()
	p.kill()
	if err := syscall.Kill(p.pid, 0); err == nil || crashes != 0 {
		t.Errorf("after a kill, signalling the process gave %v and there were %d crashes", err, crashes)
	}
	p.command = []string{"false"}
	testenv.Must(t, p.start())
	<-p.exited
	if crashes != 1 {
		t.Errorf("a process that ended by itself counted as %d crashes", crashes)
	}
}
