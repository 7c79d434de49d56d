package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/simulate"
	"github.com/weir/weir/subjects"
)

// announcing is a buffer that tells of its first write.
type announcing struct {
	bytes.Buffer
	announce func()
}

func (a *announcing) Write(data []byte) (int, error) {
	a.announce()
	return a.Buffer.Write(data)
}

// recordDuring runs a `weir record` command line while traffic is sent, and then interrupts it.
func recordDuring(t *testing.T, args []string, sendTraffic func()) outcome {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	started, ended := make(chan struct{}), make(chan int, 1)
	var out bytes.Buffer
	messages := &announcing{announce: sync.OnceFunc(func() { close(started) })}
	go func() { ended <- run(ctx, args, terminal{&out, messages}) }()
	<-started
	sendTraffic()
	interrupt()
	return outcome{<-ended, out.String(), messages.String()}
}

const everyAlgorithm = `
tiers: {premium: {multiplier: 3}}
bypass: [{name: backup, match: {token: secret-0}}]
rules:
  - {name: window, per: [principal], limit: 8/10s}
  - {name: log, match: {resource: login}, per: [ip], limit: 2/5s, algorithm: sliding_log, block: 3s}
  - {name: bucket, per: [tenant], limit: 12/10s, algorithm: token_bucket, scale: true}
  - {name: queue, match: {resource: send}, per: [], limit: 2/second, algorithm: leaky_bucket}
  - {name: tokens, per: [tenant], unit: tokens, limit: 400/20s, algorithm: fixed_window}
  - {name: trying, per: [ip], limit: 5/10s, shadow: true}
`

func TestSimulatingARecordingGivesTheLiveTotals(t *testing.T) {
	t.Parallel()
	var clock testenv.Clock
	file, server := policyFile(t, everyAlgorithm), testenv.StartNATS(t)
	flags := []string{"--policy", file, "--roles=limiter", "--nats", server.URL, "--redis", testenv.StartRedis(t).URL, "--store-timeout=30s"}
	serve(t, app.Host{Now: clock.Now}, flags...)
	weir(t, "tier", "set", "t1", "premium", "--nats", server.URL).expect(t, 0)
	serve(t, app.Host{Now: clock.Now}, flags...)

	nc, random := server.Connect(), rand.New(rand.NewPCG(1, 2))
	live := map[string]int64{}
	recorded := recordDuring(t, []string{"record", "--nats", server.URL}, func() {
		awaitRecorders(t, nc, 2)
		for i := range 400 {
			clock.Advance(time.Duration(1+random.IntN(150)) * time.Millisecond)
			check := subjects.Check{
				Resource: []string{"read", "read", "login", "send"}[random.IntN(4)], Token: fmt.Sprint("secret-", random.IntN(8)),
				Tenant: fmt.Sprint("t", random.IntN(2)), IP: fmt.Sprint("192.0.2.", random.IntN(3)),
			}
			if random.IntN(4) == 0 {
				check.ID, check.Units = fmt.Sprint(i), map[string]int64{"tokens": 100}
			}
			// A repeat is a duplicate if it has an id. Otherwise it may be refused from memory.
			for range 1 + 5*(random.IntN(10)/9) {
				decisions, err := rpc.Call[[]subjects.Decision](t.Context(), nc, subjects.BatchSubject, []subjects.Check{check})
				testenv.Must(t, err)
				live["checks"]++
				if decisions[0].Allowed {
					live["allowed"]++
				} else {
					live[decisions[0].Rule]++
				}
				live["trying"] += int64(len(decisions[0].Shadow))
				clock.Advance(time.Microsecond)
			}
			if check.ID != "" {
				settlement := subjects.Settle{Check: check, Units: map[string]int64{"tokens": random.Int64N(150)}}
				_, _ = rpc.Call[subjects.Settled](t.Context(), nc, subjects.SettleSubject, settlement) // Its check may have been refused.
			}
		}
	})
	recorded.expect(t, 0, "and dropped 0.")
	if strings.Contains(recorded.out, "secret") || strings.Contains(recorded.err, "warning") {
		t.Errorf("the recording has a token or a gap: %s", recorded.err)
	}

	simulated := weir(t, "simulate", saveFile(t, t.TempDir(), "traffic.jsonl", recorded.out), "--policy", file, "--json")
	var report simulate.Report
	testenv.Must(t, json.Unmarshal([]byte(simulated.out), &report))
	got := map[string]int64{"checks": report.Checks, "allowed": report.Allowed}
	for _, rule := range report.Rules {
		got[rule.Rule] = rule.Refused
	}
	// A rule that refused nothing would be missing from live, so this also shows that each was tested.
	if !maps.Equal(got, live) || simulated.err != "" {
		t.Errorf("simulated %v\n     live %v\n%s", got, live, simulated.err)
	}
}

func TestATurnThatWasGivenBackIsFreeInASimulation(t *testing.T) {
	t.Parallel()
	var clock testenv.Clock
	file, server := policyFile(t, "rules: [{name: pay, per: [], limit: 1/second, wait: 1m}]"), testenv.StartNATS(t)
	serve(t, app.Host{Now: clock.Now}, "--policy", file, "--roles=limiter", "--nats", server.URL)
	nc, longestMS := server.Connect(), int64(0)
	recorded := recordDuring(t, []string{"record", "--nats", server.URL}, func() {
		for i := range 10 {
			check := subjects.Check{Resource: "pay"}
			decision, err := rpc.Call[subjects.Decision](t.Context(), nc, subjects.CheckSubject, check)
			testenv.Must(t, err)
			longestMS = max(longestMS, decision.DelayMS)
			if check.ID = decision.Turn; i > 1 {
				_, err = rpc.Call[subjects.Settled](t.Context(), nc, subjects.SettleSubject, subjects.Settle{Check: check, Cost: new(int64)})
				testenv.Must(t, err)
			}
		}
	})
	var report simulate.Report
	testenv.Must(t, json.Unmarshal([]byte(weir(t, "simulate", saveFile(t, t.TempDir(), "traffic", recorded.out), "--policy", file, "--json").out), &report))
	if got := report.Rules[0].LongestWaitMS; got != longestMS || longestMS > 3000 {
		t.Errorf("the longest wait was %d ms, and is simulated as %d ms", longestMS, got)
	}
}

// awaitRecorders returns once every replica has taken the recorder's first request, which came before its own.
func awaitRecorders(t *testing.T, nc *nats.Conn, replicas int) {
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	testenv.Must(t, err)
	testenv.Must(t, nc.PublishRequest(admin.RecordCalls.Subject, inbox.Subject, []byte(`{"stop": true}`)))
	for range replicas {
		_, err := inbox.NextMsg(testenv.Patience)
		testenv.Must(t, err)
	}
}

func saveFile(t testing.TB, dir, name, text string) string {
	path := filepath.Join(dir, name)
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestRecordEndsByItselfAndSaysWhenNobodyAnswers(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	weir(t, "record", "--nats", server.URL).expect(t, exitError, "is the limiter role running")
	serve(t, app.Host{}, "--roles=limiter", "--nats", server.URL)
	weir(t, "record", "--for=1ms", "--nats", server.URL).expect(t, 0, "Recorded 0 calls, and dropped 0.")
}

func TestSimulateTellsARuleThatNeverSawItsChecksFromOneThatMatchedNothing(t *testing.T) {
	recording := saveFile(t, t.TempDir(), "traffic.jsonl", `{"time":"2027-01-04T09:30:00Z","check":{"resource":"r","user":"ada"}}`)
	weir(t, "simulate", recording, "--policy", policyFile(t, `
tiers: {pro: {}}
rules:
  - {name: plan, per: [user], limit: {default: none, pro: 3/day}}
  - {name: behind, per: [user], limit: 1/day}
  - {name: idle, match: {resource: other}, per: [user], limit: 1/day}`)).expect(t, 0, "behind counted nothing: another rule refused", "Matched nothing: idle.")
}

func TestSimulateSaysWhatIsWrongWithItsInput(t *testing.T) {
	log := saveFile(t, t.TempDir(), "access.log", "\x1b[2J - - "+`[04/Jan/2027:09:30:00 +0000] "GET / HTTP/1.1" 200 5`+"\n"+guideLog())
	weir(t, "simulate", log).expect(t, exitError, "--policy")
	weir(t, "simulate", log, "--preset=simple").expect(t, exitError, "try --format combined")
	weir(t, "simulate", log, "--preset=simple", "--format=combind").expect(t, exitError, `did you mean "combined"`)
	weir(t, "simulate", log+".1", "--preset=simple").expect(t, exitError, "access.log.1")
	weir(t, "simulate", log, "--policy", policyFile(t, "rules: 5")).expect(t, exitError, "not a valid policy")
	got := weir(t, "simulate", log, "--preset=simple", "--format=combined", "--json")
	got.expect(t, 0, `"skipped":1,`, `"callers":0,"top":[]`, "skipped 1 unreadable line:", "access.log:1: ")
	if !json.Valid([]byte(got.out)) || strings.ContainsAny(got.err, "\r\x1b") {
		t.Errorf("printed %q and %q", got.out, got.err)
	}
}
