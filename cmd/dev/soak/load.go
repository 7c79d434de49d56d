package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/cmd/dev/soak/internal/rig"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

const (
	operationInterval = 15 * time.Millisecond
	// operationsPerUser is how long each rule keeps one user, or for each second of a short window. A user then gets about twice the limit.
	operationsPerUser = 200
	// Webhooks come in bursts, which make a backlog, so that the pace is what holds them back.
	operationsPerBurst = 200
	webhooksPerBurst   = 15
	webhookTenants     = 3
	// A batch has several checks of each of a few users, so that some counters fill up within it.
	operationsPerBatch, usersInBatch, checksPerUserInBatch = 100, 4, 4

	tenant          = "soak"
	estimatedTokens = 100
	// longestLateness bounds the pause before a repeat or a settlement.
	longestLateness = 12 * time.Second
)

// load plays Weir's callers, the app behind its proxy and its webhooks' receiver, and records every request and reply.
type load struct {
	ids      history.IDs
	clock    history.Clock
	conns    []*nats.Conn
	gateways map[history.Door][]string
	// receiver is also the app behind the proxy.
	receiver *httptest.Server

	mu         sync.Mutex
	checks     []history.Check
	webhooks   []history.Webhook
	deliveries []history.Delivery
	// failedOnce holds the webhooks that the receiver has failed on purpose.
	failedOnce map[string]bool
	// reachedApp holds the names of the requests that the proxy has passed on.
	reachedApp map[string]bool
}

// newLoad starts the receiver on loopback.
func newLoad(ids history.IDs) *load {
	l := &load{ids: ids, failedOnce: map[string]bool{}, reachedApp: map[string]bool{}}
	routes := http.NewServeMux()
	routes.Handle("/", l.receive())
	routes.HandleFunc("/app/", func(_ http.ResponseWriter, r *http.Request) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.reachedApp[r.URL.RawQuery] = true
	})
	l.receiver = httptest.NewServer(routes)
	return l
}

// Connect opens a connection to each NATS node.
func (l *load) Connect(cluster *rig.Rig, clock history.Clock) error {
	l.clock, l.gateways = clock, cluster.GatewayURLs()
	urls := cluster.NATSURLs()
	for i := range urls {
		// With no buffer, a request made while there is no connection is known not to have been sent.
		conn, err := nats.Connect(strings.Join(slices.Concat(urls[i:], urls[:i]), ","), nats.DontRandomize(), nats.ReconnectBufSize(-1),
			nats.MaxReconnects(-1), nats.ReconnectWait(250*time.Millisecond), nats.Timeout(10*time.Second))
		if err != nil {
			return err
		}
		l.conns = append(l.conns, conn)
	}
	return nil
}

// Close closes the connections and the receiver.
func (l *load) Close() {
	for _, conn := range l.conns {
		conn.Close()
	}
	l.receiver.Close()
}

// Run starts operations at an even pace until the clock reaches the duration, and waits for them to end.
// The seed decides the operations. A slow machine makes fewer of them.
func (l *load) Run(ctx context.Context, seed uint64, duration time.Duration) {
	random := rand.New(rand.NewPCG(seed, 1))
	var running sync.WaitGroup
	defer running.Wait()
	for n := 0; l.clock.Now() < duration && retry.Sleep(ctx, operationInterval) == nil; n++ {
		check := drawCheck(random, n)
		door, habits := drawDoor(random, check), l.drawHabits(random, check)
		running.Go(func() { l.sendCheck(ctx, door, check, habits) })
		if n%operationsPerBatch == operationsPerBatch/2 {
			batch := drawBatch(random, n)
			running.Go(func() { l.sendBatch(ctx, batch, habits.lateBy) })
		}
		if n%operationsPerBurst != 0 {
			continue
		}
		for i := range webhooksPerBurst {
			webhook := history.Webhook{Tenant: fmt.Sprint("tenant", n/operationsPerBurst%webhookTenants), ID: fmt.Sprintf("w%d-%d", n, i)}
			if random.IntN(8) == 0 {
				webhook.ID += failOnceSuffix
			}
			running.Go(func() { l.sendWebhook(ctx, webhook) })
		}
	}
}

// drawCheck returns the nth operation. Every other user gives its checks ids, so that the doubt about
// checks without one does not loosen the bounds on those with one.
func drawCheck(random *rand.Rand, n int) history.Check {
	mix := []string{
		"window", "window", "window", "bucket", "bucket", "bucket", "local", "local", "log", "log", "log", "log", tokensRule, tokensRule, broadcastRule,
		"fixed", "fixed", "fixed", "sliding", "sliding", "sliding", "refill", "refill", refundsRule, refundsRule,
	}
	rule := mix[random.IntN(len(mix))]
	user := n / operationsPerUser / max(1, int(rules[rule].Window.Seconds()))
	check := history.Check{Rule: rule, User: fmt.Sprint(rule, user), ID: fmt.Sprint("c", n), Amount: 1}
	switch {
	case rule == tokensRule:
		check.Amount, check.SettledAmount = estimatedTokens, random.Int64N(2*estimatedTokens)
	case rule == refundsRule:
		check.Amount, check.SettledAmount = estimatedTokens, random.Int64N(estimatedTokens)
	case rule == broadcastRule:
		for i := range 1 + random.IntN(8) {
			check.Recipients = append(check.Recipients, fmt.Sprint("r", i))
		}
	case (user+len(rule))%2 == 0:
		check.ID = ""
	}
	return check
}

func drawBatch(random *rand.Rand, n int) (batch []history.Check) {
	for len(batch) < usersInBatch*checksPerUserInBatch {
		check := drawCheck(random, n)
		if rules[check.Rule].Unit != "" || check.Recipients != nil {
			continue
		}
		for range checksPerUserInBatch {
			if check.ID != "" {
				check.ID = fmt.Sprintf("b%d-%d", n, len(batch))
			}
			batch = append(batch, check)
		}
	}
	random.Shuffle(len(batch), func(i, j int) { batch[i], batch[j] = batch[j], batch[i] })
	return batch
}

// sendBatch sends checks in one message, and after a pause those that have ids once more.
func (l *load) sendBatch(ctx context.Context, batch []history.Check, pause time.Duration) {
	for _, isRepeat := range []bool{false, true} {
		var wire []subjects.Check
		var sent []*history.Check
		for i, check := range batch {
			if !isRepeat || check.ID != "" {
				wire, sent = append(wire, wireOf(check)), append(sent, &batch[i])
			}
		}
		if len(wire) == 0 || (isRepeat && retry.Sleep(ctx, pause) != nil) {
			break
		}
		for i, attempt := range l.attemptBatch(ctx, wire) {
			sent[i].Attempts = append(sent[i].Attempts, attempt)
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.checks = append(l.checks, batch...)
}

func wireOf(check history.Check) subjects.Check {
	return subjects.Check{Resource: check.Rule, User: check.User, Tenant: tenant, ID: check.ID}
}

// drawDoor sends about half of the requests through the gateway. The proxy takes no id, and does not tell its
// client that a decision was degraded, so it gets only the checks of rules that fail closed.
func drawDoor(random *rand.Rand, check history.Check) history.Door {
	doors := []history.Door{history.NATS, history.NATS, history.API}
	if check.ID == "" && rules[check.Rule].OnStoreFailure == "closed" {
		doors = append(doors, history.Proxy, history.Proxy)
	}
	return doors[random.IntN(len(doors))]
}

// habits is what a caller does after Weir has accepted its request.
type habits struct {
	// repeats says that it sends the request once more, like one that missed the reply.
	repeats bool
	// lateBy is a pause before that repeat. A caller that settles spreads it over its repeats and its settlement.
	lateBy time.Duration
}

// drawHabits has half of the callers pause for any part of the time for which their id is kept.
func (l *load) drawHabits(random *rand.Rand, check history.Check) habits {
	drawn, keep := habits{repeats: random.IntN(2) == 0}, l.ids.Keep
	if rules[check.Rule].Unit != "" {
		keep = l.ids.KeepWithUnits
	}
	if random.IntN(2) == 0 {
		drawn.lateBy = time.Duration(random.Float64() * float64(min(keep, longestLateness)))
	}
	return drawn
}

// sendCheck sends a check or a broadcast, and settles a check that has tokens.
func (l *load) sendCheck(ctx context.Context, door history.Door, check history.Check, habits habits) {
	wire := wireOf(check)
	switch {
	case door == history.Proxy:
		check.Attempts = []history.Attempt{l.attemptAtProxy(ctx, check)}
	case check.ID == "":
		check.Attempts = []history.Attempt{l.attempt(ctx, door, subjects.CheckSubject, wire)}
	case check.Rule == broadcastRule:
		broadcast := subjects.Broadcast{Check: wire, Recipients: check.Recipients, Payload: json.RawMessage(`{}`)}
		check.Attempts = l.attemptUntilAnswered(ctx, door, subjects.BroadcastSubject, broadcast, habits)
	case rules[check.Rule].Unit != "":
		if habits.repeats {
			habits.lateBy /= 3
		}
		wire.Units = map[string]int64{"tokens": check.Amount}
		check.Attempts = l.attemptUntilAnswered(ctx, door, subjects.CheckSubject, wire, habits)
		if slices.ContainsFunc(check.Attempts, history.Attempt.AcceptedExactly) && retry.Sleep(ctx, habits.lateBy) == nil {
			settle := subjects.Settle{Check: wire, Units: map[string]int64{"tokens": check.SettledAmount}}
			check.Settlements = l.attemptUntilAnswered(ctx, door, subjects.SettleSubject, settle, habits)
		}
	default:
		check.Attempts = l.attemptUntilAnswered(ctx, door, subjects.CheckSubject, wire, habits)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.checks = append(l.checks, check)
}

func (l *load) sendWebhook(ctx context.Context, webhook history.Webhook) {
	wire := subjects.Webhook{Tenant: webhook.Tenant, ID: webhook.ID, URL: l.receiver.URL + "/" + webhook.Tenant, Payload: json.RawMessage(`{}`)}
	webhook.Attempts = l.attemptUntilAnswered(ctx, history.NATS, subjects.WebhookSendSubject, wire, habits{})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.webhooks = append(l.webhooks, webhook)
}

// Record copies into the history what the callers and the receiver have seen so far.
func (l *load) Record(h *history.History) {
	l.mu.Lock()
	defer l.mu.Unlock()
	h.IDs, h.Rules, h.WebhooksPerSecond = l.ids, rules, webhooksPerSecond
	h.Checks, h.Webhooks, h.Deliveries = slices.Clone(l.checks), slices.Clone(l.webhooks), slices.Clone(l.deliveries)
}

// failOnceSuffix ends the id of a webhook whose first delivery gets a 500, so that retries are tested too.
const failOnceSuffix = "-fail-once"

func (l *load) receive() http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		timestamp, err := strconv.ParseInt(r.Header.Get("Webhook-Timestamp"), 10, 64)
		if err != nil {
			http.Error(w, "a webhook needs a timestamp", http.StatusBadRequest)
			return
		}
		id := r.Header.Get("Webhook-Id")
		l.mu.Lock()
		defer l.mu.Unlock()
		fail := strings.HasSuffix(id, failOnceSuffix) && !l.failedOnce[id]
		if fail {
			l.failedOnce[id] = true
			w.WriteHeader(http.StatusInternalServerError)
		}
		l.deliveries = append(l.deliveries, history.Delivery{
			Tenant: strings.TrimPrefix(r.URL.Path, "/"), ID: id, Arrived: l.clock.Now(), Timestamp: timestamp, Succeeded: !fail,
		})
	}
}
