package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/retry"
)

// llmPolicy has two routes to the same stand-in. Both meet a rule on requests, and one also two budgets.
const llmPolicy = `prices: {m: {input: 1, output: 1}}
gateway:
  routes:
    - {path: /llm/, llm: true, fields: {user: header.X-User}}
    - {path: /plain/, fields: {user: header.X-User}}
rules:
  - {name: calls, per: user, limit: 1000M/minute}
  - {name: daily, per: user, unit: tokens, algorithm: fixed_window, limit: 1000M/day}
  - {name: spend, per: user, unit: microusd, algorithm: fixed_window, limit: $1000/month, meter: true}`

const (
	llmStreams = 1000
	// openingTime is the pause after a stream's first token, in which the other streams are opened.
	openingTime = 3 * time.Second
)

// serveModel streams as many tokens as the query says. They come at the pace that it names, or else as fast as they are taken.
func serveModel(w http.ResponseWriter, r *http.Request) {
	const token = `data: {"id":"chatcmpl-123","object":"chat.completion.chunk","created":1800000000,"model":"m",` +
		`"choices":[{"index":0,"delta":{"content":" cat"},"logprobs":null,"finish_reason":null}],"usage":null}` + "\n\n"
	tokens, _ := strconv.Atoi(r.FormValue("tokens"))
	pace, _ := time.ParseDuration(r.FormValue("pace"))
	w.Header().Set("Content-Type", "text/event-stream")
	controller := http.NewResponseController(w)
	for i := range tokens {
		if i == 1 {
			time.Sleep(openingTime)
		} else if i > 1 && pace > 0 {
			time.Sleep(pace)
		}
		if _, err := io.WriteString(w, token); errors.Join(err, controller.Flush()) != nil {
			return
		}
	}
	fmt.Fprintf(w, `data: {"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":%d}}`+"\n\ndata: [DONE]\n\n", tokens)
}

// modelRoute is one of the two routes.
type modelRoute struct {
	url       string
	transport *http.Transport
	// pace is the time between a stream's tokens.
	pace time.Duration
	// servers are those of both routes, and cost adds up what they spend on this one's events.
	servers servers
	cost    *eventCost
}

type eventCost struct {
	spent  processorTime
	events int64
}

func chatBody(prompt string) string {
	return `{"model":"m","stream":true,"messages":[{"role":"user","content":"` + prompt + `"}]}`
}

// stream makes one call, and tells of each token. It fails if fewer come than were asked for.
func (m modelRoute) stream(ctx context.Context, user int, body string, tokens int, each func()) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, fmt.Sprintf("%s?tokens=%d&pace=%v", m.url, tokens, m.pace), strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("X-User", strconv.Itoa(user))
	response, err := m.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	lines := bufio.NewScanner(response.Body)
	for lines.Scan() {
		if line := lines.Bytes(); len(line) > 7 && string(line[len(line)-5:]) == "null}" {
			tokens--
			each()
		}
	}
	if tokens != 0 {
		return errors.Join(lines.Err(), fmt.Errorf("a stream with the status %d lacks %d tokens", response.StatusCode, tokens))
	}
	return nil
}

// firstToken is the median time to the first token in milliseconds, with one call at a time.
func (m modelRoute) firstToken(ctx context.Context, body string, duration time.Duration) (float64, error) {
	var times []float64
	for end := time.Now().Add(duration); time.Now().Before(end); {
		start := time.Now()
		if err := m.stream(ctx, 0, body, 1, func() { times = append(times, time.Since(start).Seconds()*1000) }); err != nil {
			return 0, err
		}
	}
	return loadgen.Median(times), nil
}

// eventRate is the tokens a second of all the streams together, once each is flowing.
func (m modelRoute) eventRate(ctx context.Context, duration time.Duration) (float64, error) {
	const neverReached = 1_000_000
	ctx, stop := context.WithTimeout(ctx, duration+time.Minute)
	defer stop()
	streams, ctx := errgroup.WithContext(ctx)
	var events, flowing atomic.Int64
	for user := range llmStreams {
		streams.Go(func() error {
			seen := 0
			return m.stream(ctx, user, chatBody("Hello"), neverReached, func() {
				events.Add(1)
				if seen++; seen == 2 {
					flowing.Add(1)
				}
			})
		})
	}
	for flowing.Load() < llmStreams && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	before, spentBefore, start := events.Load(), m.servers.timeSoFar(), time.Now()
	interrupted := retry.Sleep(ctx, duration) != nil
	passed := events.Load() - before
	rate := float64(passed) / time.Since(start).Seconds()
	m.cost.events += passed
	m.cost.spent.addDifference(spentBefore, m.servers.timeSoFar())
	stop()
	if err := streams.Wait(); interrupted {
		return 0, err
	}
	time.Sleep(2 * time.Second) // The proxy settles the streams that were left.
	return rate, nil
}

// compareLLM measures what a route's llm costs, beside the same proxy without it.
func (c *comparison) compareLLM() error {
	s := c.startWeir(c.weir, llmPolicy)
	if c.err != nil {
		return c.err
	}
	transport := &http.Transport{MaxIdleConnsPerHost: llmStreams}
	routes := [...]modelRoute{
		{url: "http://" + s.proxy + "/plain/chat/completions", transport: transport, servers: s.servers},
		{url: "http://" + s.proxy + "/llm/chat/completions", transport: transport, servers: s.servers},
	}
	megabyte := chatBody(strings.Repeat(`The quick fox, 42 times.\n`, 1_000_000/26))
	added := func(without, with float64) float64 { return with - without }
	ratio := func(without, with float64) float64 { return with / without }
	rateAt := func(pace time.Duration) func(modelRoute) (float64, error) {
		return func(m modelRoute) (float64, error) {
			m.pace = pace
			return m.eventRate(c.ctx, c.duration)
		}
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "MEASURE\tWITHOUT LLM\tWITH\tADDED, OR RATIO\tRANGE\tTARGET")
	for _, trial := range []struct {
		name    string
		measure func(modelRoute) (float64, error)
		compare func(without, with float64) float64
		goal    target
	}{
		{"first token, ms", func(m modelRoute) (float64, error) { return m.firstToken(c.ctx, chatBody("Hello"), c.duration) }, added, target{most: 1}},
		{"the same after a 1 MB prompt", func(m modelRoute) (float64, error) { return m.firstToken(c.ctx, megabyte, c.duration) }, added, target{most: 10}},
		{"events a second, 1,000 streams of 100", rateAt(10 * time.Millisecond), ratio, target{least: 0.8}},
		{"the same with no pause between events", rateAt(0), ratio, target{least: 0.8}},
	} {
		var figures [len(routes)][]float64
		var costs [len(routes)]eventCost
		var compared []float64
		for round := range c.rounds {
			for i, route := range routes {
				route.cost = &costs[i]
				figure, err := trial.measure(route)
				if err != nil {
					return fmt.Errorf("%s: %w", trial.name, err)
				}
				figures[i] = append(figures[i], figure)
			}
			compared = append(compared, trial.compare(figures[0][round], figures[1][round]))
		}
		median := loadgen.Median(compared)
		fmt.Fprintf(table, "%s\t%.2f\t%.2f\t%.2f\t%.2f to %.2f\t%s\n", trial.name, loadgen.Median(figures[0]), loadgen.Median(figures[1]),
			median, slices.Min(compared), slices.Max(compared), trial.goal.judge(median))
		reportEventCost(table, costs[0], costs[1])
	}
	return s.expectAllAllowed(c.ctx)
}

// reportEventCost adds rows of processor time, which depends less than a rate on what else the machine is doing.
func reportEventCost(table io.Writer, without, with eventCost) {
	if without.events == 0 || with.events == 0 {
		return
	}
	for i, name := range [...]string{"the clients", "NATS", "Weir", "Redis"} {
		each := func(c eventCost) float64 { return float64(c.spent[i].Microseconds()) / float64(c.events) }
		fmt.Fprintf(table, "  processor µs an event, in %s\t%.2f\t%.2f\t\t\t\n", name, each(without), each(with))
	}
}
