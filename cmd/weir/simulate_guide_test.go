package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// guideLog is ten minutes of forty people who search, and of one scraper.
func guideLog() string {
	var log strings.Builder
	random := rand.New(rand.NewPCG(1, 2))
	write := func(address string, minute, times int) {
		for range times {
			at := testenv.Epoch.Add(time.Duration(minute*60+random.IntN(60)) * time.Second).Format("02/Jan/2006:15:04:05 -0700")
			fmt.Fprintf(&log, "%s - - [%s] \"GET /search?q=weir HTTP/1.1\" 200 512 \"-\" \"Mozilla/5.0\"\n", address, at)
		}
	}
	for minute := range 10 {
		for person := range 40 {
			write(fmt.Sprint("198.51.100.", person), minute, 1+random.IntN(7)+random.IntN(7)+random.IntN(7)*random.IntN(2))
		}
		if minute%4 == 1 {
			write("203.0.113.9", minute, 200+random.IntN(100))
		}
	}
	return log.String()
}

// ruleGuide follows docs/guides/try-a-rule.md in a folder, beside a running Weir.
type ruleGuide struct {
	t         *testing.T
	dir, nats string
	reload    chan os.Signal
	clock     testenv.Clock
	nc        *nats.Conn
}

func TestTheGuideTakesARuleFromALogToEnforcement(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../docs/guides/try-a-rule.md")
	testenv.Must(t, err)
	g := &ruleGuide{t: t, dir: t.TempDir(), reload: make(chan os.Signal)}
	saveFile(t, g.dir, "access.log", guideLog())
	commands := 0
	for _, block := range regexp.MustCompile("(?s)```(\\w+)\n(.*?)```").FindAllStringSubmatch(strings.ReplaceAll(string(page), "\r", ""), -1) {
		if block[1] == "yaml" {
			g.savePolicy(strings.Fields(block[2])[1], block[2])
			continue
		}
		for _, step := range strings.Split(block[2], "$ weir ")[1:] {
			command, want, _ := strings.Cut(step, "\n")
			if got := g.run(strings.Fields(command)); got != want {
				t.Errorf("weir %s printed:\n%sEND", command, got)
			}
			commands++
		}
	}
	if commands != 6 {
		t.Errorf("the guide has %d commands", commands)
	}
}

// savePolicy starts Weir with the first policy.yaml, and waits until each later one is in force.
func (g *ruleGuide) savePolicy(name, text string) {
	path := saveFile(g.t, g.dir, name, text)
	switch {
	case name != "policy.yaml":
	case g.nats == "":
		g.nats = serve(g.t, app.Host{Now: g.clock.Now, Reload: g.reload}, "--policy", path, "--roles=limiter,audit").NATS
		g.nc = testenv.Connect(g.t, g.nats)
	default:
		g.reload <- syscall.SIGHUP
		want := weir(g.t, "policy", "show", path, "--json").out
		testenv.Eventually(g.t, "the reload", func() bool { return weir(g.t, "policy", "show", "--live", "--json", "--nats", g.nats).out == want })
	}
}

func (g *ruleGuide) run(args []string) string {
	for i, arg := range args {
		if filepath.Ext(arg) != "" && args[0] != "check" {
			args[i] = filepath.Join(g.dir, arg)
		}
	}
	var result outcome
	switch args[0] {
	case "simulate":
		result = weir(g.t, args...)
	case "record":
		redirect := slices.Index(args, ">")
		result = recordDuring(g.t, slices.Concat(args[:redirect], []string{"--nats", g.nats}), func() {
			for minute := range 10 {
				g.clock.Advance(time.Minute)
				g.search("203.0.113.9", 50)
				g.search("198.51.100.1", 1+minute)
				g.search("198.51.100.2", 9)
			}
		})
		saveFile(g.t, g.dir, filepath.Base(args[redirect+1]), result.out)
		result.out = ""
	case "audit":
		g.search("203.0.113.9", 31)
		testenv.Eventually(g.t, "the audit record", func() bool {
			result = weir(g.t, append(args, "--nats", g.nats, "--since=2027-01-03", "--until=2027-01-05")...)
			return strings.Contains(result.out, "shadow_limited")
		})
	default:
		result = weir(g.t, append(args, "--nats", g.nats)...)
	}
	return result.out + result.err
}

func (g *ruleGuide) search(address string, times int) {
	check := subjects.Check{Resource: "search", IP: address, Attrs: map[string]string{"credential": "none"}}
	decisions, err := rpc.Call[[]subjects.Decision](g.t.Context(), g.nc, subjects.BatchSubject, slices.Repeat([]subjects.Check{check}, times))
	if err != nil || !decisions[times-1].Allowed {
		g.t.Fatalf("a rule in shadow refused: %v", err)
	}
}
