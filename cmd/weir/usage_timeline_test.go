package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/consumers/usage"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/subjects"
)

var timelineSeeds = flag.Uint64("timelines", 2, "how many random timelines of use to follow")

const timelinePolicy = `
timezone: America/New_York
tiers: {pro: {}, enterprise: {}}
ids: {keep_with_units: 24h}
rules:
  - name: ai
    per: [tenant]
    unit: tokens
    algorithm: fixed_window
    limit: {default: 300/month, pro: 900/month, enterprise: unlimited}
    included: {default: 100, pro: 200}
    meter: true
    notify: [50%]
`

var (
	timelineLimits   = map[string]int64{"default": 300, "pro": 900}
	timelineIncluded = map[string]int64{"default": 100, "pro": 200, "enterprise": 100}
)

// account is the test's own model of a tenant. It shares no code with Weir.
type account struct {
	name, tier string
	cycleDay   int
	// start and end bound the running period. held is what its quota has used, and resets counts resets.
	start, end    time.Time
	held, granted int64
	resets        int
	periods       []*billedPeriod
}

type billedPeriod struct {
	start, end     time.Time
	used, included int64
	// noticeDue says that the quota has been seen at its threshold.
	noticeDue bool
}

// reservation is an admitted check that can still be settled.
type reservation struct {
	check   subjects.Check
	account *account
	period  *billedPeriod
	date    string
	resets  int
}

type timeline struct {
	*rand.Rand
	t        *testing.T
	zone     *time.Location
	clock    testenv.Clock
	nats     *testenv.NATS
	redis    *testenv.Redis
	redisURL string
	nc       *nats.Conn
	// stops holds the functions that stop the two limiters and the role usage.
	stops [3]func()

	accounts []*account
	open     []reservation
	tally    map[string]int64
	ids      int
}

func TestRandomTimelinesEndWithTheReportThatWasSpent(t *testing.T) {
	t.Parallel()
	for seed := range *timelineSeeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			l := startTimeline(t, seed)
			for step := range 240 {
				switch step {
				case 60, 180:
					l.loseRedis()
				case 120:
					l.loseJetStream()
				}
				l.takeStep()
			}
			l.expectPeriods()
			l.expectNotices()
		})
	}
}

func startTimeline(t *testing.T, seed uint64) *timeline {
	l := &timeline{Rand: rand.New(rand.NewPCG(seed, 13)), t: t, nats: testenv.StartNATS(t), tally: map[string]int64{}}
	var err error
	l.zone, err = time.LoadLocation("America/New_York")
	testenv.Must(t, err)
	// Redis has the ACL that the docs give, which is that of the first release.
	docs, err := os.ReadFile("../../docs/operations.md")
	testenv.Must(t, err)
	l.redis = testenv.StartRedis(t, append([]string{"--user"}, strings.Fields(string(regexp.MustCompile(`ACL SETUSER (.*)`).FindSubmatch(docs)[1]))...)...)
	l.redisURL, l.nc = "redis://weir:password@"+l.redis.Address, l.nats.Connect()
	for process := range l.stops {
		l.start(process)
	}
	for _, name := range []string{"acme", "=beta", "gamma"} {
		a := &account{name: name, tier: "default", cycleDay: 1, end: time.Date(2027, time.January, 1, 0, 0, 0, 0, l.zone)}
		l.accounts = append(l.accounts, a)
	}
	l.moveClock(0)
	return l
}

func (l *timeline) start(process int) {
	nc := l.nats.Connect()
	l.stops[process] = testenv.Run(l.t, func(ctx context.Context, ready func()) error {
		if process == len(l.stops)-1 {
			return usage.Run(ctx, usage.Config{Env: role.Env{NATS: nc, Policy: []byte(timelinePolicy), Now: l.clock.Now, Ready: ready}})
		}
		return limiter.Run(ctx, limiter.Config{
			Env:   role.Env{NATS: nc, Policy: []byte(timelinePolicy), Now: l.clock.Now, Ready: ready},
			Redis: limiter.Redis{URL: l.redisURL, Timeout: testenv.Patience},
			Tick:  100 * time.Millisecond,
		})
	})
}

// nextCycleDay returns the first midnight after a moment on which the account's months begin.
func (l *timeline) nextCycleDay(a *account, after time.Time) time.Time {
	year, month, day := after.In(l.zone).Date()
	for {
		day++
		midnight := time.Date(year, month, day, 0, 0, 0, 0, l.zone)
		isLast := midnight.AddDate(0, 0, 1).Day() == 1
		if midnight.Day() == a.cycleDay || (isLast && midnight.Day() < a.cycleDay) {
			return midnight
		}
	}
}

func (a *account) period() *billedPeriod { return a.periods[len(a.periods)-1] }

func (l *timeline) moveClock(by time.Duration) {
	l.clock.Advance(by)
	for _, a := range l.accounts {
		for !l.clock.Now().Before(a.end) {
			a.start, a.end, a.held, a.granted = a.end, l.nextCycleDay(a, a.end), 0, 0
			a.periods = append(a.periods, &billedPeriod{start: a.start, end: a.end, included: timelineIncluded[a.tier]})
		}
	}
}

func (l *timeline) takeStep() {
	a := l.accounts[l.IntN(len(l.accounts))]
	switch roll := l.IntN(100); {
	case roll < 45:
		l.check(a, true)
	case roll < 65:
		l.settle()
	case roll < 73:
		l.open = nil // Their ids expire.
		l.moveClock(time.Duration(l.Int64N(int64(12 * 24 * time.Hour))))
	case roll < 79: // A check is made just before its period ends, and is settled just after.
		l.open = nil
		l.moveClock(a.end.Sub(l.clock.Now()) - time.Millisecond)
		l.check(a, true)
		l.moveClock(time.Millisecond)
		l.settle()
	case roll < 89:
		l.changePlan(a)
	case roll < 93:
		l.operate("grant", a.name, "ai", "50")
		a.granted += 50
		l.expectQuota(a)
	case roll < 97:
		l.reset(a)
	default:
		process := l.IntN(len(l.stops))
		l.stops[process]()
		l.start(process)
	}
}

func (l *timeline) operate(args ...string) {
	l.t.Helper()
	testenv.Eventually(l.t, "weir "+args[0], func() bool { return weir(l.t, append(args, "--nats", l.nats.URL)...).code == 0 })
}

func (l *timeline) reset(a *account) {
	l.operate("reset", "--tenant", a.name)
	a.held = 0
	a.resets++
}

func (l *timeline) changePlan(a *account) {
	a.tier = []string{"default", "pro", "enterprise"}[l.IntN(3)]
	args := []string{"tier", "set", a.name, a.tier}
	if l.IntN(3) == 0 {
		a.cycleDay = []int{1, 17, 31}[l.IntN(3)]
		args = append(args, fmt.Sprint("--cycle-day=", a.cycleDay))
		a.end = l.nextCycleDay(a, l.clock.Now())
	}
	l.operate(args...)
	a.period().end, a.period().included = a.end, timelineIncluded[a.tier]
	l.expectQuota(a)
}

func askLimiter[Reply any](l *timeline, subject string, request any) (reply Reply, err error) {
	testenv.Eventually(l.t, "a limiter", func() bool {
		ctx, cancel := context.WithTimeout(l.t.Context(), testenv.Patience)
		defer cancel()
		reply, err = rpc.Call[Reply](ctx, l.nc, subject, request)
		return !errors.Is(err, nats.ErrNoResponders)
	})
	return reply, err
}

// check sends a check, and now and then sends it again. With whole set, the store has lost nothing, so the
// model knows what the decision must be.
func (l *timeline) check(a *account, whole bool) {
	l.ids++
	amount := l.Int64N(5) * 20
	c := subjects.Check{Resource: "chat", Tenant: a.name, ID: fmt.Sprint(l.ids), Units: map[string]int64{"tokens": amount}}
	d, err := askLimiter[subjects.Decision](l, subjects.CheckSubject, c)
	testenv.Must(l.t, err)
	limit, limited := timelineLimits[a.tier]
	if fits := !limited || a.held+max(amount, 1) <= limit+a.granted; whole && (d.Allowed != fits || d.Degraded) {
		l.t.Fatalf("%d tokens for %+v: got %+v", amount, a, d)
	}
	date := l.clock.Now().In(l.zone).Format(time.DateOnly)
	if d.Allowed {
		l.bill(a, a.period(), date, amount)
		a.held += amount
	}
	if !whole {
		return
	}
	a.period().noticeDue = a.period().noticeDue || 2*a.held >= timelineIncluded[a.tier]
	if d.Allowed {
		l.open = append(l.open, reservation{c, a, a.period(), date, a.resets})
	}
	if d.Allowed && l.IntN(3) == 0 {
		_, err := askLimiter[subjects.Decision](l, subjects.CheckSubject, c)
		testenv.Must(l.t, err)
	}
}

func (l *timeline) bill(a *account, period *billedPeriod, date string, amount int64) {
	period.used += amount
	l.tally[a.name+" ai "+date] += amount
}

func (l *timeline) settle() {
	if len(l.open) == 0 {
		return
	}
	r, actual := l.open[len(l.open)-1], l.Int64N(5)*20
	l.open = l.open[:len(l.open)-1]
	for range 1 + l.IntN(2) {
		_, err := askLimiter[subjects.Settled](l, subjects.SettleSubject, map[string]any{"check": r.check, "units": map[string]int64{"tokens": actual}})
		testenv.Must(l.t, err)
	}
	a, change := r.account, actual-r.check.Units["tokens"]
	l.bill(a, r.period, r.date, change)
	if change > 0 || (r.period == a.period() && r.resets == a.resets) {
		a.held += change
	}
}

// expectQuota waits until a run of answers, and so very likely each replica's, agrees with the model.
func (l *timeline) expectQuota(a *account) {
	l.t.Helper()
	var got subjects.UsageReply
	agreeing := 0
	defer func() {
		if agreeing == 0 {
			l.t.Logf("at %v the model has %+v, and Weir %+v", l.clock.Now(), a, got)
		}
	}()
	testenv.Eventually(l.t, "the quota", func() bool {
		for agreeing = 0; agreeing < 12; agreeing++ {
			got, _ = askLimiter[subjects.UsageReply](l, subjects.UsageSubject, subjects.Check{Tenant: a.name})
			var limit *int64
			if amount, limited := timelineLimits[a.tier]; limited {
				limit = new(amount + a.granted)
			}
			if len(got.Usage) != 1 || got.Usage[0].Used != a.held || got.Usage[0].Reset != a.end.Unix() || !reflect.DeepEqual(got.Usage[0].Limit, limit) {
				agreeing = 0
				return false
			}
		}
		return true
	})
}

func (l *timeline) awaitReport() {
	l.t.Helper()
	nonzero := maps.Clone(l.tally)
	maps.DeleteFunc(nonzero, func(_ string, used int64) bool { return used == 0 })
	awaitReport(l.t, l.nats.URL, nonzero)
}

// loseRedis goes on checking while Redis is down, and also while its counters are being restored.
func (l *timeline) loseRedis() {
	l.expectNotices()
	l.redis.Kill()
	l.open = nil
	for _, a := range l.accounts {
		l.check(a, false)
	}
	l.redis.Start()
	for _, a := range l.accounts {
		l.expectRedis(a)
	}
	l.awaitReport() // A check that Redis may have seen is billed only once Redis answers again.
	if l.IntN(2) == 0 {
		l.reset(l.accounts[0])
	}
	for range 6 {
		l.check(l.accounts[l.IntN(2)], false)
	}
	for _, a := range l.accounts {
		l.expectQuota(a)
	}
}

// expectRedis waits until a run of answers is not degraded.
func (l *timeline) expectRedis(a *account) {
	testenv.Eventually(l.t, "Redis", func() bool {
		for range 12 {
			d, err := askLimiter[subjects.Decision](l, subjects.PeekSubject, subjects.Check{Resource: "chat", Tenant: a.name, Units: map[string]int64{"tokens": 0}})
			if err != nil || d.Degraded {
				return false
			}
		}
		return true
	})
}

// loseJetStream goes on checking while nothing can be stored, and then restarts NATS.
func (l *timeline) loseJetStream() {
	l.nats.StopJetStream()
	for range 10 {
		l.check(l.accounts[l.IntN(len(l.accounts))], true)
		l.settle()
	}
	l.nats.Stop()
	l.nats.Start()
	l.nc = l.nats.Connect()
	l.awaitReport()
}

func (l *timeline) expectPeriods() {
	l.awaitReport()
	var want []admin.UsageRow
	for _, a := range l.accounts {
		for _, p := range a.periods {
			if p.used != 0 {
				want = append(want, admin.UsageRow{
					Tenant: a.name, Rule: "ai", Unit: "tokens", From: p.start.Format(time.DateOnly), To: p.end.AddDate(0, 0, -1).Format(time.DateOnly),
					Used: p.used, Included: &p.included, Overage: new(max(0, p.used-p.included)),
				})
			}
		}
	}
	var wantCSV strings.Builder
	testenv.Must(l.t, writeUsageCSV(&wantCSV, admin.TidyUsage(want)))
	lastCells := regexp.MustCompile(`(?m)(,[^,\n]*){2}$`) // The model does not follow which use was degraded.
	var got string
	defer func() {
		if l.t.Failed() {
			l.t.Logf("reported:\n%s\nmodelled:\n%s", got, &wantCSV)
		}
	}()
	testenv.Eventually(l.t, "the periods", func() bool {
		got = weir(l.t, "usage", "report", "--from=2027-01-01", "--to=2030-12-31", "--by=period", "--csv", "--nats", l.nats.URL).out
		return lastCells.ReplaceAllString(got, "") == lastCells.ReplaceAllString(wantCSV.String(), "")
	})
}

// expectNotices waits for the notices that are due in the running periods, and fails if any was sent twice.
// The clock moves by months in a moment, so that of an earlier period may have been dropped as too late.
func (l *timeline) expectNotices() {
	js, err := jetstream.New(l.nc)
	testenv.Must(l.t, err)
	stream, err := js.Stream(l.t.Context(), events.StreamName)
	testenv.Must(l.t, err)
	sent, next := map[*billedPeriod]int{}, uint64(1)
	testenv.Eventually(l.t, "the notices", func() bool {
		for {
			msg, err := stream.GetMsg(l.t.Context(), next, jetstream.WithGetMsgSubject(events.Quota.Subject()))
			if err != nil {
				break
			}
			next = msg.Sequence + 1
			event, err := events.Decode(msg.Subject, msg.Data)
			testenv.Must(l.t, err)
			l.eachPeriod(func(a *account, p *billedPeriod) {
				if a.name == event.Tenant && !event.Time.Before(p.start) && event.Time.Before(p.end) {
					sent[p] += int(event.Count)
				}
			})
		}
		complete := true
		l.eachPeriod(func(a *account, p *billedPeriod) {
			if sent[p] > 1 {
				l.t.Fatalf("%s had %d notices in the period from %v", a.name, sent[p], p.start)
			}
			complete = complete && (sent[p] == 1 || !p.noticeDue || p != a.period())
		})
		return complete
	})
}

func (l *timeline) eachPeriod(visit func(*account, *billedPeriod)) {
	for _, a := range l.accounts {
		for _, p := range a.periods {
			visit(a, p)
		}
	}
}
