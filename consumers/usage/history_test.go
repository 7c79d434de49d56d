package usage

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

type fixture struct {
	*history
	t testing.TB
}

func newFixture(t testing.TB) fixture {
	js, err := jetstream.New(testenv.StartNATS(t).Connect())
	testenv.Must(t, err)
	return fixture{t: t}.on(js)
}

// on returns another process's view of the same streams.
func (f fixture) on(js jetstream.JetStream) fixture {
	h := &history{js: js, bounds: boundsFor(1 << 20), log: zap.NewNop()}
	var err error
	h.journal, err = streams.Ensure(f.t.Context(), js, metering.Journal(1))
	testenv.Must(f.t, err)
	h.blocks, err = streams.Ensure(f.t.Context(), js, metering.History(1))
	testenv.Must(f.t, err)
	return fixture{h, f.t}
}

func day(date string) metering.Day {
	parsed, err := metering.ParseDay(date)
	if err != nil {
		panic(err)
	}
	return parsed
}

var january = metering.Terms{From: day("2027-01-01"), To: day("2027-01-31"), Included: metering.NothingIncluded, IncludedAtEnd: metering.NothingIncluded}

func use(tenant, principal string, on metering.Day, amount int64) metering.Record {
	return metering.Record{Key: metering.Key{Tenant: tenant, Principal: principal, Rule: "calls"}, Counter: "calls:x", Day: on, Used: amount, Terms: january}
}

func (f fixture) publish(sender string, number int64, records ...metering.Record) {
	byPlace := map[metering.Place][]byte{}
	for _, record := range records {
		place := metering.Place{Day: record.Day, Shard: record.Shard()}
		byPlace[place] = metering.AppendRecord(byPlace[place], &record)
	}
	batch := metering.Batch{Sender: sender, Number: number, Records: map[metering.Place]metering.Records{}}
	for place, encoded := range byPlace {
		batch.Records[place] = metering.Records(encoded)
	}
	_, err := f.js.Publish(f.t.Context(), metering.JournalSubject, batch.Encode())
	testenv.Must(f.t, err)
}

func (f fixture) compactAll() {
	for done := (compaction{}); !done.whole; {
		var err error
		done, err = f.compact(f.t.Context(), f.bounds.blockBytes)
		testenv.Must(f.t, err)
	}
}

func (f fixture) rows(request admin.ReportRequest, today string) (rows []admin.UsageRow, pages int) {
	ask := func(ctx context.Context, r admin.ReportRequest) (admin.UsageReport, error) {
		q, err := parseQuery(r, day(today))
		testenv.Must(f.t, err)
		page, err := f.report(ctx, q, 62)
		if text, _ := json.Marshal(page); len(text) > f.bounds.pageBytes {
			f.t.Errorf("a page has %d bytes", len(text))
		}
		pages++
		return page, err
	}
	for page, err := range admin.ReportUsage.PagesFrom(f.t.Context(), request, ask) {
		testenv.Must(f.t, err)
		rows = append(rows, page.Rows...)
	}
	return admin.TidyUsage(rows), pages
}

var wholeJanuary = admin.ReportRequest{From: "2027-01-01", To: "2027-01-31"}

func (f fixture) expectTotals(want map[string]int64) {
	f.t.Helper()
	got := map[string]int64{}
	rows, _ := f.rows(wholeJanuary, "2027-02-01")
	for _, row := range rows {
		got[row.Tenant] += row.Used
	}
	if !reflect.DeepEqual(got, want) {
		f.t.Fatalf("got totals %v, want %v", got, want)
	}
}

func TestAReportCanBeOfOneCaller(t *testing.T) {
	t.Parallel()
	const id = "0123456789abcdef"
	f, on := newFixture(t), day("2027-01-04")
	f.publish("a", 1, use("t", "user:ada", on, 1), use("t", "user:adam", on, 2), use("t", "api_key:"+id, on, 4), use("t", "", on, 8))
	for principal, want := range map[string]int64{"user:ada": 1, "api_key:" + id: 4, id: 4} {
		request := wholeJanuary
		request.Principal = principal
		if rows, _ := f.rows(request, "2027-02-01"); len(rows) != 1 || rows[0].Used != want {
			t.Errorf("%s has %+v", principal, rows)
		}
	}
	if _, err := parseQuery(admin.ReportRequest{From: "2027-01-01", To: "2027-01-31", Principal: "ada"}, on); err == nil {
		t.Error("a name without its kind was taken, and would report nothing")
	}
}

func TestABatchCountsOnceHoweverLateItIsRepeated(t *testing.T) {
	t.Parallel()
	f, today := newFixture(t), day("2027-01-05")
	f.publish("a", 1, use("acme", "", today, 10))
	f.publish("a", 1, use("acme", "", today, 10))
	f.publish("b", 1, use("acme", "", today, 5), use("beta", "", today, 1))
	f.publish("a", 2, use("acme", "", today, -3))
	want := map[string]int64{"acme": 12, "beta": 1}
	f.expectTotals(want)
	f.compactAll()
	f.expectTotals(want)
	f.publish("a", 1, use("acme", "", today, 10))
	f.expectTotals(want)
	f.compactAll()
	f.expectTotals(want)
}

// purgeFails is a journal whose process dies just before it can shorten it.
type purgeFails struct{ jetstream.Stream }

func (purgeFails) Purge(context.Context, ...jetstream.StreamPurgeOpt) error { return context.Canceled }

func TestCompactionsThatDieOrRaceLoseAndRepeatNothing(t *testing.T) {
	t.Parallel()
	f, want := newFixture(t), map[string]int64{}
	dying := f.on(f.js)
	dying.journal = purgeFails{dying.journal}
	racers := []fixture{dying, f.on(f.js), f.on(f.js)}
	racers[1].bounds.journalBytes = 1
	for number := range int64(12) {
		tenant := fmt.Sprint("t", number%3)
		want[tenant] += number + 1
		f.publish("a", number+1, use(tenant, "", day("2027-01-05"), number+1))
		var racing sync.WaitGroup
		for _, racer := range racers {
			racing.Go(func() { _, _ = racer.compact(t.Context(), racer.bounds.blockBytes) }) // Those that lose a race fail.
		}
		f.expectTotals(want)
		racing.Wait()
	}
	f.compactAll()
	f.expectTotals(want)
}

func TestStrayMessagesAreSkippedAndNewerOnesKept(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	_, err := f.js.Publish(t.Context(), metering.JournalSubject, []byte("hello"))
	testenv.Must(t, err)
	f.publish("a", 1, use("acme", "", day("2027-01-05"), 1))
	f.compactAll()
	f.expectTotals(map[string]int64{"acme": 1})

	_, err = f.js.Publish(t.Context(), metering.JournalSubject, []byte("WJ\x02"))
	testenv.Must(t, err)
	if _, err := f.compact(t.Context(), f.bounds.blockBytes); err == nil || !strings.Contains(err.Error(), "later release") {
		t.Fatalf("got %v", err)
	}
}

func TestPagesHoldEachRowOnceWithinTheirBounds(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var records []metering.Record
	for i := range 600 {
		records = append(records, use(fmt.Sprint("<t>", i/2), "", day("2027-01-05")+metering.Day(i%2), int64(i+1)))
	}
	f.publish("a", 1, records...)
	f.compactAll()
	request := wholeJanuary
	request.By = "Day"
	whole, _ := f.rows(request, "2027-02-01")
	f.bounds.pageBytes, f.bounds.heldRecords = 32<<10, 5
	paged, pages := f.rows(request, "2027-02-01")
	if len(whole) != len(records) || pages < 3 || !reflect.DeepEqual(whole, paged) {
		t.Fatalf("%d rows at once, and %d in %d pages", len(whole), len(paged), pages)
	}
}

func TestACrowdedDayKeepsEveryTotalAndTheQuietTenantsDetail(t *testing.T) {
	t.Parallel()
	f, today := newFixture(t), day("2027-01-05")
	f.bounds.blockBytes = 700
	var records []metering.Record
	for i := range 6000 {
		records = append(records, use("crowd", "user:"+check.Fingerprint(fmt.Sprint(i)), today, 100))
	}
	for i := range 20 {
		records = append(records, use("quiet", fmt.Sprint("user:", i), today, 1))
	}
	f.publish("a", 1, records...)
	f.compactAll()
	f.bounds.blockBytes = 1 << 20
	f.expectTotals(map[string]int64{"crowd": 600_000, "quiet": 20})
	rows, _ := f.rows(wholeJanuary, "2027-02-01")
	others := map[string]int{}
	for _, row := range rows {
		if row.Principal == metering.Others {
			others[row.Tenant]++
		}
	}
	if !reflect.DeepEqual(others, map[string]int{"crowd": 1}) {
		t.Fatalf("rows of others, by tenant: %v", others)
	}
}

func TestOverageFollowsPeriodsAndThePlanAtTheirEnd(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	record := func(date string, used int64, from, to string, included, atEnd int64) metering.Record {
		r := use("acme", "", day(date), used)
		r.Terms = metering.Terms{At: metering.Stamp{MS: int64(r.Day)}, From: day(from), To: day(to), Included: included, IncludedAtEnd: atEnd}
		return r
	}
	f.publish("a", 1,
		record("2027-01-10", 80, "2027-01-01", "2027-01-31", 10, 10),
		record("2027-01-20", 0, "2027-01-01", "2027-02-16", 100, 100), // An upgrade, with a new cycle day.
		record("2027-02-02", 50, "2027-01-01", "2027-02-16", 100, 100),
		record("2027-02-20", 120, "2027-02-17", "2027-03-16", 100, 10), // The tier is set to expire.
	)
	for _, c := range []struct{ from, to, by, today, want string }{
		{"2027-01-01", "2027-01-31", "", "2027-02-21", "2027-01-01 2027-01-31 80 100 0;"},
		{"2027-02-01", "2027-02-28", "", "2027-02-21", "2027-02-01 2027-02-28 170 - 50;"},
		{"2027-02-01", "2027-02-28", "period", "2027-02-21", "2027-01-01 2027-02-16 130 100 30;2027-02-17 2027-03-16 120 100 20;"},
		{"2027-03-01", "2027-03-01", "period", "2027-03-17", "2027-02-17 2027-03-16 120 10 110;"},
		{"2027-01-11", "2027-02-02", "day", "2027-03-17", "2027-02-02 2027-02-02 50 - -;"},
		{"2027-01-11", "2027-01-31", "", "2027-03-17", ""},
	} {
		optional := func(number *int64) any {
			if number == nil {
				return "-"
			}
			return *number
		}
		got := ""
		rows, _ := f.rows(admin.ReportRequest{From: c.from, To: c.to, By: c.by}, c.today)
		for _, row := range rows {
			got += fmt.Sprintf("%s %s %d %v %v;", row.From, row.To, row.Used, optional(row.Included), optional(row.Overage))
		}
		if got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestAPeriodIsWholeHoweverOftenItWasLengthened(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	early, late := use("acme", "", day("2027-01-05"), 7), use("acme", "", day("2027-06-05"), 1)
	late.Terms.At.MS, late.Terms.To = 1, day("2027-06-16")
	f.publish("a", 1, early, late)
	rows, _ := f.rows(admin.ReportRequest{From: "2027-06-01", To: "2027-06-30", By: "period"}, "2027-07-01")
	if len(rows) != 1 || rows[0].Used != 8 {
		t.Errorf("got %+v", rows)
	}
}

func TestBadRequestsNameTheirField(t *testing.T) {
	t.Parallel()
	for field, request := range map[string]admin.ReportRequest{
		"from:": {From: "1/1/2027", To: "2027-01-31"},
		"to: i": {From: "2027-01-02", To: "2027-01-01"},
		`to: "`: {From: "2027-01-02", To: "2027-02-30"},
		"by:":   {From: "2027-01-01", To: "2027-01-31", By: "week"},
	} {
		if _, err := parseQuery(request, 0); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%+v: got %v", request, err)
		}
	}
	if _, err := parseCursor(cursor{Shard: metering.Shards}.String()); err == nil {
		t.Error("a cursor past the last shard was taken")
	}
}

// fill records a day for each of a number of counters, as unlike each other as real ones are. It returns
// the size of the history.
func (f fixture) fill(days, counters int, key func(i int) metering.Key) (bytes float64) {
	random, number := rand.New(rand.NewPCG(1, 2)), int64(0)
	for d := range days {
		var records []metering.Record
		for i := range counters {
			r := use("", "", january.From+metering.Day(d), 1+random.Int64N(5000))
			ms := int64(r.Day)*86_400_000 + random.Int64N(86_400_000)
			r.Key, r.Counter = key(i), "calls:"+base64Hash(i)
			r.Terms.At, r.Terms.Included, r.Terms.IncludedAtEnd = metering.Stamp{MS: ms, Tiebreak: ms*1000 + random.Int64N(1000)}, 50_000, 50_000
			first := ms - random.Int64N(40_000_000)
			r.Spans = []metering.Span{{
				Generation: random.Uint32() >> 8, Amount: r.Used, First: metering.Stamp{MS: first, Tiebreak: first*1000 + random.Int64N(1000)}, LastMS: ms + random.Int64N(1000),
			}}
			if records = append(records, r); len(records) == 5000 || i == counters-1 {
				number++
				f.publish("a", number, records...)
				records = nil
			}
		}
		f.compactAll()
	}
	info, err := f.blocks.Info(f.t.Context())
	testenv.Must(f.t, err)
	return float64(info.State.Bytes)
}

func base64Hash(i int) string {
	sum := sha256.Sum256(fmt.Append(nil, i))
	return base64.RawURLEncoding.EncodeToString(sum[:12])
}

func BenchmarkMonthOfTenThousandTenants(b *testing.B) {
	const days, tenants = 31, 10_000
	f := newFixture(b)
	bytes := f.fill(days, tenants, func(i int) metering.Key { return metering.Key{Tenant: fmt.Sprint("tenant-", i), Rule: "calls"} })
	for by, wantRows := range map[string]int{"": tenants, admin.ByDay: days * tenants} {
		b.Run("by="+by, func(b *testing.B) {
			request := wholeJanuary
			request.By = by
			for b.Loop() {
				if rows, _ := f.rows(request, "2027-02-01"); len(rows) != wantRows {
					b.Fatalf("%d rows", len(rows))
				}
			}
			b.ReportMetric(bytes/days/tenants, "stored-B/counter-day")
		})
	}
	b.Run("one tenant", func(b *testing.B) { // This is what a tenant's page on the dashboard asks.
		request := wholeJanuary
		request.By, request.Tenant = admin.ByDay, "tenant-0"
		for b.Loop() {
			if rows, _ := f.rows(request, "2027-02-01"); len(rows) != days {
				b.Fatalf("%d rows", len(rows))
			}
		}
	})
}

func BenchmarkDayOfAMillionPrincipals(b *testing.B) {
	const principals = 1_000_000
	f := newFixture(b)
	started := time.Now()
	bytes := f.fill(1, principals, func(i int) metering.Key {
		return metering.Key{Principal: "api_key:" + check.Fingerprint(fmt.Sprint("key", i)), Rule: "calls"}
	})
	filling := time.Since(started)
	for b.Loop() {
		if rows, _ := f.rows(wholeJanuary, "2027-02-01"); len(rows) != principals {
			b.Fatalf("%d rows", len(rows))
		}
	}
	b.ReportMetric(bytes/principals, "stored-B/counter-day")
	b.ReportMetric(filling.Seconds(), "s-to-record")
}

func TestNoRowIsNegative(t *testing.T) {
	day := func(day metering.Day, used, degraded int64) metering.Record {
		return metering.Record{Day: day, Used: used, Degraded: degraded, Terms: metering.Terms{From: 1, To: 30, Included: metering.NothingIncluded}}
	}
	q := query{ReportRequest: admin.ReportRequest{By: admin.ByDay}, from: 1, to: 30}
	var got [][2]int64
	// The first refund was sent after midnight without Redis, and the second is of a check that is not billed.
	for _, row := range q.rowsOf([]metering.Record{day(1, 40_000, 0), day(2, -39_900, -39_900), day(4, 25, -35), day(9, -60, 0)}) {
		got = append(got, [2]int64{row.Used, row.Degraded})
	}
	if want := [][2]int64{{100, 0}, {25, 0}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTheRoleMeasuresItsJournalItsHistoryAndWhatItCombined(t *testing.T) {
	t.Parallel()
	f, metrics := newFixture(t), prometheus.NewRegistry()
	const callers = 24 * compactAtBatches
	var crowd []metering.Record // Their names take more than one block holds.
	for random := rand.NewChaCha8([32]byte{}); len(crowd) < callers; {
		name := make([]byte, 250)
		_, _ = random.Read(name) // It never fails.
		if record := use("crowd", "user:"+hex.EncodeToString(name), day("2027-01-04"), 1); record.Shard() == 0 {
			crowd = append(crowd, record)
		}
	}
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		const policy = "rules: [{name: calls, per: [tenant, user], limit: unlimited, meter: true}]"
		return Run(ctx, Config{role.Env{NATS: f.js.Conn(), Metrics: metrics, Policy: []byte(policy), Ready: ready}})
	})
	for i, batch := range slices.Collect(slices.Chunk(crowd, callers/compactAtBatches)) {
		if i == compactAtBatches-1 {
			testenv.AwaitMetric(t, metrics, float64(i), "weir_usage_journal_batches")
		}
		f.publish("a", int64(i+1), batch...)
	}
	testenv.AwaitMetric(t, metrics, 0, "weir_usage_journal_batches")
	history, err := f.blocks.Info(t.Context())
	testenv.Must(t, err)
	testenv.AwaitMetric(t, metrics, float64(history.State.Bytes), "weir_usage_history_bytes")
	rows, _ := f.rows(wholeJanuary, "2027-02-01")
	others := slices.IndexFunc(rows, func(row admin.UsageRow) bool { return row.Principal == metering.Others })
	if others < 0 {
		t.Fatalf("all %d callers are named", len(rows))
	}
	testenv.AwaitMetric(t, metrics, float64(rows[others].Used), "weir_usage_combined_total")
}

// losesAWrite sends its first write where nobody answers, as to a leader that is dying.
type losesAWrite struct {
	jetstream.JetStream
	once sync.Once
}

func (l *losesAWrite) Publish(ctx context.Context, subject string, data []byte, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	l.once.Do(func() { subject = "unanswered" })
	return l.JetStream.Publish(ctx, subject, data, options...)
}

func TestALostWriteHoldsTheHistoryUpOnlyUntilThatCallTimesOut(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	nc := f.js.Conn()
	_, err := nc.SubscribeSync("unanswered")
	testenv.Must(t, err)
	for i := range compactAtBatches {
		f.publish("a", int64(i+1), use("acme", "", january.From, 1))
	}
	js := &losesAWrite{JetStream: streams.New(nc, "", streams.Budget{}, jetstream.WithDefaultTimeout(500*time.Millisecond))}
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return Run(ctx, Config{role.Env{NATS: nc, JS: js, Policy: []byte("rules: [{name: calls, per: [tenant], limit: unlimited, meter: true}]"), Ready: ready}})
	})
	testenv.Eventually(t, "an empty journal", func() bool {
		journal, err := f.journal.Info(t.Context())
		return err == nil && journal.State.Msgs == 0
	})
}
