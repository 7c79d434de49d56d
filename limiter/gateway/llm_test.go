package gateway_test

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/gateway"
	"github.com/weir/weir/subjects"
)

// provider stands in for OpenAI's chat/completions. The stand-ins for every endpoint, which are held to the SDKs'
// types, are in limiter/ts/test.
type provider struct {
	// spent is its own count of tokens, and open that of the calls which it is serving. calls numbers them.
	spent, open, calls atomic.Int64
	// readers holds a channel for each stream, on which its client asks for the next token. So a stream is never
	// far ahead of its client, however busy the machine is.
	readers sync.Map
	// gate, if set, holds every plain call until it is closed.
	gate chan struct{}
}

// promptTokens is the provider's count of every prompt here. Weir's estimate is the same.
const promptTokens = 8

// chat is a call that writes so many words, after reasoning for so many tokens unseen.
func chat(words, unseen int, members string) string {
	return fmt.Sprintf(`{"model": "m", "messages": [{"role": "user", "content": "my old pet cat"}], "words": %d, "unseen": %d%s}`, words, unseen, members)
}

func (p *provider) serve(w http.ResponseWriter, r *http.Request) {
	p.open.Add(1)
	defer p.open.Add(-1)
	call := struct {
		Words, Unseen, N int
		Stream           bool
		Limit            int `json:"max_tokens"`
		NewLimit         int `json:"max_completion_tokens"`
	}{N: 1}
	if _ = json.NewDecoder(r.Body).Decode(&call); call.Words < 0 {
		http.Error(w, "no such model", http.StatusNotFound)
		return
	}
	limit, finish := cmp.Or(call.Limit, call.NewLimit, 1e6), "stop"
	if call.Unseen = min(call.Unseen, limit); call.Words+call.Unseen > limit {
		call.Words, finish = limit-call.Unseen, "length"
	}
	usage := fmt.Sprintf(`"usage":{"prompt_tokens":%d,"completion_tokens":%d,"completion_tokens_details":{"reasoning_tokens":%d}}`,
		promptTokens, call.N*(call.Words+call.Unseen), call.Unseen)
	p.spent.Add(int64(promptTokens + call.N*call.Unseen))
	if !call.Stream {
		if p.spent.Add(int64(call.N * call.Words)); p.gate != nil {
			<-p.gate
		}
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q},"finish_reason":%q}],%s}`, strings.Repeat(" cat", call.Words), finish, usage)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	next, _ := p.readers.Load(r.Header.Get("X-Call"))
	for i := range call.N * call.Words {
		p.spent.Add(1)
		fmt.Fprintf(w, "data: {\"choices\":[{\"index\":%d,\"delta\":{\"content\":\" cat\"}}]}\n\n", i%call.N)
		w.(http.Flusher).Flush()
		select {
		case <-next.(chan struct{}):
		case <-r.Context().Done():
			return
		}
	}
	fmt.Fprintf(w, "data: {\"choices\":[{\"index\":0,\"finish_reason\":%q}]}\n\ndata: {\"choices\":[],%s}\n\ndata: [DONE]\n\n", finish, usage)
}

// completion is what a client saw of a call.
type completion struct {
	status, words int
	cutOff        bool
}

// call makes a call as ada. If leaveAfter is not 0, it hangs up after so many words.
func (p *provider) call(t *testing.T, proxy, body string, leaveAfter int) (got completion) {
	id, next := fmt.Sprint(p.calls.Add(1)), make(chan struct{}, 1)
	p.readers.Store(id, next)
	response := open(t, http.DefaultClient, "POST", proxy+"/v1/chat/completions", strings.NewReader(body), "X-User: ada", "X-Call: "+id)
	defer response.Body.Close()
	got.status = response.StatusCode
	lines := bufio.NewScanner(response.Body)
	for lines.Buffer(nil, 1<<20); lines.Scan(); {
		words := strings.Count(lines.Text(), " cat")
		got.words, got.cutOff = got.words+words, got.cutOff || strings.Contains(lines.Text(), `"length"`)
		if leaveAfter > 0 && got.words >= leaveAfter {
			break
		}
		if words > 0 {
			select {
			case next <- struct{}{}:
			default:
			}
		}
	}
	return got
}

func llmPolicy(rules ...string) string {
	return `
prices: {m: {input: 1, output: 10}}
gateway:
  routes: [{path: /v1/, llm: true, fields: {user: header.X-User}}]
rules:
  - ` + strings.Join(rules, "\n  - ")
}

func daily(tokens int) string {
	return fmt.Sprintf("{name: daily, per: [user], unit: tokens, algorithm: fixed_window, limit: %d/day}", tokens)
}

// used is what ada has used under a rule.
func (d *deployment) used(rule string) int64 {
	weir, err := client.New(d.nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(d.t, err)
	all, err := weir.Usage(d.t.Context(), subjects.Check{User: "ada"})
	testenv.Must(d.t, err)
	for _, usage := range all {
		if usage.Rule == rule {
			return usage.Used
		}
	}
	return 0
}

// twoReplicas runs two limiters on one Redis, and two gateways.
func twoReplicas(t *testing.T, policy string, p *provider) (d *deployment, proxies []string) {
	d = &deployment{t: t, nats: testenv.StartNATS(t), app: httptest.NewServer(http.HandlerFunc(p.serve))}
	t.Cleanup(d.app.Close)
	d.nc = d.nats.Connect()
	redis := limiter.Redis{URL: testenv.StartRedis(t).URL, Timeout: testenv.Patience}
	for range 2 {
		env := role.Env{NATS: d.nats.Connect(), Policy: []byte(policy), Now: d.clock.Now}
		testenv.Run(t, func(ctx context.Context, ready func()) error {
			cfg := limiter.Config{Env: env, Redis: redis}
			cfg.Ready = ready
			return limiter.Run(ctx, cfg)
		})
		testenv.Run(t, func(ctx context.Context, ready func()) error {
			cfg := gateway.Config{
				Env: env, Flags: gateway.Flags{Proxy: "127.0.0.1:0", Upstream: d.app.URL}, Bounds: gateway.Bounds{Check: testenv.Patience, Drain: 1},
				Listening: func(at map[admin.Entry]string) { proxies = append(proxies, "http://"+at[admin.Proxy]) },
			}
			cfg.Ready = ready
			return gateway.Run(ctx, cfg)
		})
	}
	return d, proxies
}

func inParallel(n int, call func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { call(i) })
	}
	all.Wait()
}

const streamed = `, "stream": true`

func TestABudgetHoldsAgainstParallelCallsOnTwoReplicas(t *testing.T) {
	t.Parallel()
	const budget, words = 6000, 480 // A hundred calls would use eight times the budget.
	for name, bodies := range map[string][]string{
		"streams":   {chat(words, 0, streamed)},
		"plain":     {chat(words, 0, `, "max_tokens": 500`)},
		"reasoning": {chat(10, words, streamed+`, "reasoning_effort": "high", "max_tokens": 1000`)},
		"every way": {
			chat(words, 0, ""), chat(words/4, 0, `, "n": 4, "max_tokens": 200`), chat(words/4, 0, streamed+`, "n": 4`),
			chat(words, 0, streamed+`, "stream_options": {"include_usage": false}`), chat(words, 0, `, "max_tokens": -1`),
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := new(provider)
			d, proxies := twoReplicas(t, llmPolicy(daily(budget)), p)
			inParallel(100, func(i int) {
				if got := p.call(t, proxies[i%2], bodies[i%len(bodies)], 0); got.status != 200 && got.status != 429 {
					t.Errorf("got %+v", got)
				}
			})
			testenv.Eventually(t, "the provider's calls to end", func() bool { return p.open.Load() == 0 })
			spent, charged := p.spent.Load(), d.used("daily")
			// The provider may write one more token on each stream that is being cut off.
			if spent > budget*102/100 || spent < budget*95/100 || charged > spent || charged < spent-100 {
				t.Errorf("the provider counted %d and Weir %d, of a budget of %d", spent, charged, budget)
			}
		})
	}
}

func TestCallsThatAskForMuchAndUseLittleAreAllServedWhole(t *testing.T) {
	t.Parallel()
	p := new(provider)
	d, proxies := twoReplicas(t, llmPolicy(daily(50_000), "{name: calls, per: [user], limit: 60/day}"), p)
	for _, members := range []string{`, "max_tokens": 32000`, `, "max_tokens": 32000` + streamed, `, "max_tokens": 64000`} {
		inParallel(20, func(i int) {
			if got := p.call(t, proxies[i%2], chat(200, 0, members), 0); got != (completion{status: 200, words: 200}) {
				t.Errorf("with%s: got %+v", members, got)
			}
		})
	}
	if tokens, calls := d.used("daily"), d.used("calls"); tokens != p.spent.Load() || calls != 60 {
		t.Errorf("charged %d tokens of %d, and %d calls of 60", tokens, p.spent.Load(), calls)
	}
}

func TestACallIsNotCutShortByAnOpenReservation(t *testing.T) {
	t.Parallel()
	p := &provider{gate: make(chan struct{})}
	d := deploy(t, llmPolicy(daily(1000)), p.serve, func(c *gateway.Config) { c.Bounds.OpenReservations = 50 * time.Millisecond })
	var first sync.WaitGroup
	first.Go(func() { p.call(t, d.proxy, chat(10, 0, `, "max_tokens": 900`), 0) })
	testenv.Eventually(t, "the first call", func() bool { return p.open.Load() == 1 })
	send(t, "POST", d.proxy+"/v1/chat/completions", chat(500, 0, ""), "X-User: ada").
		expect(429, "still running", "Retry-After: 1\n", "!X-Should-Retry")
	close(p.gate)
	first.Wait()
	if got := p.call(t, d.proxy, chat(5000, 0, ""), 0); got != (completion{200, 1000 - 10 - 2*promptTokens, true}) {
		t.Errorf("the call that could have all the rest got %+v", got)
	}
}

func TestLeavingAvoidsNoCharge(t *testing.T) {
	t.Parallel()
	p := &provider{gate: make(chan struct{})}
	d := deploy(t, llmPolicy(daily(1_000_000)), p.serve)
	settled := func(what string) {
		t.Helper()
		testenv.Eventually(t, "the charge of "+what, func() bool { return p.open.Load() == 0 && d.used("daily") == p.spent.Load() })
	}
	p.call(t, d.proxy, chat(9000, 0, streamed), 250)
	if settled("a stream"); p.spent.Load() != 250+promptTokens {
		t.Errorf("the provider went on to %d tokens", p.spent.Load())
	}

	body := chat(700, 0, "")
	conn := d.dial(d.proxy, fmt.Sprintf("POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nX-User: ada\r\nContent-Length: %d\r\n\r\n%s", len(body), body))
	testenv.Eventually(t, "the plain call", func() bool { return p.open.Load() == 1 })
	conn.Close()
	time.Sleep(50 * time.Millisecond) // If the proxy were to cancel the call, it would do so now.
	close(p.gate)
	settled("a plain call")

	p.call(t, d.proxy, chat(1, 300, streamed), 0) // The replica learns that the model reasons unasked.
	for what, body := range map[string]string{
		"unseen reasoning": chat(1, 300, streamed),
		"unseen input":     chat(150, 0, streamed+`, "reasoning_effort": "none", "previous_response_id": "a long talk"`),
	} {
		p.call(t, d.proxy, body, 1)
		time.Sleep(50 * time.Millisecond)
		cancelled := p.open.Load() == 0
		next, _ := p.readers.Load(fmt.Sprint(p.calls.Load()))
		if close(next.(chan struct{})); cancelled {
			t.Errorf("the call with %s was cancelled before its usage came", what)
		}
		settled(what)
	}
}

func TestALongStreamIsChargedExactlyInDollars(t *testing.T) {
	t.Parallel()
	p := new(provider)
	d := deploy(t, llmPolicy("{name: spend, per: [user], unit: microusd, algorithm: fixed_window, limit: $0.05/month}"), p.serve)
	if got := p.call(t, d.proxy, chat(4321, 0, streamed), 0); got.words != 4321 || d.used("spend") != 43_210+promptTokens {
		t.Errorf("got %+v for %d microusd", got, d.used("spend"))
	}
	if got := p.call(t, d.proxy, chat(4321, 0, streamed), 0); got != (completion{200, 677, true}) {
		t.Errorf("the stream that ran out got %+v", got)
	}
	send(t, "POST", d.proxy+"/v1/chat/completions", chat(1, 0, ""), "X-User: ada").expect(429, "insufficient_quota", "$0.05", "X-Should-Retry: false")
	send(t, "POST", d.proxy+"/v1/messages", `{"model": "other"}`, "X-User: bob").expect(403, "permission_error", "other")
}

func TestAProvidersLimitIsKeptByWaitingOnceForEachCall(t *testing.T) {
	t.Parallel()
	p := new(provider)
	d := deploy(t, llmPolicy("{name: provider, per: [attrs.model], unit: tokens, limit: 600/hour, wait: 1s}"), p.serve)
	if got := p.call(t, d.proxy, chat(900, 0, streamed), 0); got != (completion{status: 200, words: 900}) {
		t.Errorf("a stream that has had its turn got %+v", got)
	}
	if got := p.call(t, d.proxy, chat(1, 0, streamed), 0); got.status != 429 {
		t.Errorf("the next call got %+v, although its turn is an hour away", got)
	}
	d.clock.Advance(2 * time.Hour)
	if got := p.call(t, d.proxy, chat(10, 0, `, "max_tokens": 32000`), 0); got != (completion{status: 200, words: 10}) {
		t.Errorf("a call that asks for more than the rule ever allows got %+v", got)
	}
}

func TestABudgetsBlockHoldsButOnlyARefusalStartsIt(t *testing.T) {
	t.Parallel()
	p := new(provider)
	d := deploy(t, llmPolicy("{name: burst, per: [user], unit: tokens, algorithm: sliding_log, limit: 100/minute, block: 1h}"), p.serve)
	for i, want := range []int{200, 200, 429, 429} {
		if i == 3 {
			d.clock.Advance(2 * time.Minute)
		}
		if got := p.call(t, d.proxy, chat(40, 0, ""), 0); got.status != want {
			t.Errorf("call %d got %+v", i, got)
		}
	}
}

func TestWhatCannotBeCountedIsRefusedAndNothingIsLogged(t *testing.T) {
	t.Parallel()
	p := new(provider)
	core, logs := observer.New(zap.DebugLevel)
	d := deploy(t, llmPolicy(daily(1000)), p.serve, func(c *gateway.Config) { c.Logger = zap.New(core) })
	post := func(path, body string, headers ...string) answer {
		return send(t, "POST", d.proxy+path, body, append(headers, "X-User: ada")...)
	}
	post("/v1/completions", chat(1, 0, "")).expect(403, `"error":{`)
	post("//v1/chat/completions", chat(1, 0, "")).expect(403)
	post("/x/../v1/chat/completions", chat(1, 0, "")).expect(403)
	post("/v1/responses", chat(1, 0, `, "background": true`)).expect(400, "background")
	post("/v1/messages", `{"model": "m", "system": "my old pet cat`).expect(400, `"type":"error"`, "!pet")
	post("/v1/chat/completions", "my old pet cat", "Content-Encoding: br").expect(415)
	send(t, "POST", d.proxy+"/v1/chat/completions", chat(1, 0, "")).expect(400, `"error":{`, "X-User")
	if d.served.Load() != 0 {
		t.Fatal("a refused request reached the provider")
	}
	post("/v1/chat/completions", chat(-1, 0, "")).expect(404, "no such model")
	if d.used("daily") != 0 {
		t.Error("the provider's error was charged")
	}

	compress := func(text string) string {
		var packed bytes.Buffer
		writer, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
		_, _ = io.WriteString(writer, text)
		writer.Close()
		return packed.String()
	}
	post("/v1/chat/completions", compress(strings.Repeat(" ", 33<<20)), "Content-Encoding: gzip").expect(413)
	post("/v1/chat/completions", compress(chat(5, 0, "")), "Content-Encoding: gzip").expect(200, "cat cat")
	d.app.Close()
	post("/v1/chat/completions", chat(5, 0, "")).expect(502, "server_error")
	if used := d.used("daily"); used != 5+promptTokens {
		t.Errorf("charged %d", used)
	}
	for _, entry := range logs.All() {
		if text := fmt.Sprint(entry.Message, entry.ContextMap()); strings.Contains(text, " cat") {
			t.Errorf("logged %s", text)
		}
	}
}

// heldOpen makes plain calls that the provider holds at its gate, and returns once it has so many of them and the
// others have had time to follow.
func (p *provider) heldOpen(t *testing.T, all *sync.WaitGroup, proxy string, calls, reach, maxTokens int) {
	before := p.open.Load()
	for range calls {
		all.Go(func() {
			if got := p.call(t, proxy, chat(10, 0, fmt.Sprintf(`, "max_tokens": %d`, maxTokens)), 0); got != (completion{status: 200, words: 10}) {
				t.Errorf("a plain call got %+v", got)
			}
		})
	}
	testenv.Eventually(t, "the plain calls", func() bool { return p.open.Load() >= before+int64(reach) })
	time.Sleep(200 * time.Millisecond)
}

// pausedStream opens a stream, whose provider waits after the first word. Finish reads the rest.
func (p *provider) pausedStream(t *testing.T, proxy string, words int) (finish func() completion) {
	next := make(chan struct{})
	p.readers.Store("paused", next)
	response := open(t, http.DefaultClient, "POST", proxy+"/v1/chat/completions", strings.NewReader(chat(words, 0, streamed)), "X-User: ada", "X-Call: paused") //nolint:bodyclose // open closes it.
	return func() completion {
		defer response.Body.Close()
		close(next)
		text, _ := io.ReadAll(response.Body)
		return completion{response.StatusCode, bytes.Count(text, []byte(" cat")), bytes.Contains(text, []byte(`"length"`))}
	}
}

func TestPlainCallsLeaveRoomForARunningStream(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		calls, reach, maxTokens int
		patience                time.Duration
	}{
		"many that fill the budget":     {calls: 12, reach: 7, maxTokens: 970},
		"one that just fits":            {calls: 1, maxTokens: 9800},
		"one that has waited its limit": {calls: 1, reach: 1, maxTokens: 32000, patience: time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, plain := &provider{gate: make(chan struct{})}, new(sync.WaitGroup)
			d := deploy(t, llmPolicy(daily(10_000), "{name: calls, per: [user], limit: 60/day}"), p.serve,
				func(config *gateway.Config) { config.Bounds.OpenReservations = c.patience })
			finish := p.pausedStream(t, d.proxy, 2000)
			p.heldOpen(t, plain, d.proxy, c.calls, c.reach, c.maxTokens)
			if got := finish(); got != (completion{status: 200, words: 2000}) {
				t.Errorf("the stream got %+v", got)
			}
			close(p.gate)
			plain.Wait()
			if tokens, calls := d.used("daily"), d.used("calls"); tokens != p.spent.Load() || calls != int64(c.calls+1) {
				t.Errorf("charged %d tokens of %d, and %d calls of %d", tokens, p.spent.Load(), calls, c.calls+1)
			}
		})
	}
}

func TestAStreamStartsOnlyWhenItHasRoomToRun(t *testing.T) {
	t.Parallel()
	p, all := &provider{gate: make(chan struct{})}, new(sync.WaitGroup)
	d := deploy(t, llmPolicy(daily(10_000)), p.serve)
	p.heldOpen(t, all, d.proxy, 1, 1, 9500)
	if got := p.call(t, d.proxy, chat(150, 0, streamed+`, "max_tokens": 200`), 0); got != (completion{status: 200, words: 150}) {
		t.Errorf("a stream whose limit fits got %+v", got)
	}
	time.AfterFunc(500*time.Millisecond, func() { close(p.gate) })
	if got := p.call(t, d.proxy, chat(600, 0, streamed), 0); got != (completion{status: 200, words: 600}) {
		t.Errorf("a stream that needs more got %+v", got)
	}
	all.Wait()
}

func TestALongStreamUnderAnAmpleBudgetTakesFewStepsAndIsChargedExactly(t *testing.T) {
	t.Parallel()
	p := new(provider)
	d := deploy(t, llmPolicy(daily(10_000_000)), p.serve)
	checks, err := d.nc.SubscribeSync(subjects.Prefix + "*")
	testenv.Must(t, errors.Join(err, d.nc.Flush()))
	if got := p.pausedStream(t, d.proxy, 6050)(); got != (completion{status: 200, words: 6050}) {
		t.Errorf("got %+v", got)
	}
	testenv.Must(t, d.nc.Flush())
	if n, _, _ := checks.Pending(); n == 0 || n > 15 || d.used("daily") != p.spent.Load() {
		t.Errorf("%d requests to the limiter charged %d tokens of %d", n, d.used("daily"), p.spent.Load())
	}
}

func TestACallThatLeavesBeforeItsTurnCostsNothing(t *testing.T) {
	t.Parallel()
	for _, delay := range []string{"wait: 5m", "algorithm: leaky_bucket, queue: 5"} {
		t.Run(delay, func(t *testing.T) {
			t.Parallel()
			p := new(provider)
			d := deploy(t, llmPolicy(daily(1000), "{name: provider, per: [attrs.model], limit: 1/minute, "+delay+"}"), p.serve)
			body := chat(10, 0, `, "max_tokens": 500`)
			p.call(t, d.proxy, body, 0)
			conn := d.dial(d.proxy, fmt.Sprintf("POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nX-User: ada\r\nContent-Length: %d\r\n\r\n%s", len(body), body))
			testenv.Eventually(t, "the reservation", func() bool { return d.used("daily") > 500 })
			conn.Close()
			testenv.Eventually(t, "the refund", func() bool { return d.used("daily") == 10+promptTokens })
			if d.served.Load() != 1 {
				t.Error("the call reached the provider")
			}
		})
	}
}
