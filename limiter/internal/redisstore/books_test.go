package redisstore

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

// onePage is a bookkeeper that notes what the store tells it. It takes a new book when one is closed.
type onePage struct {
	mu     sync.Mutex
	book   string
	number int64
	told   []store.Use
}

func (p *onePage) Open(int, int64) store.Page { return p }

func (p *onePage) Name() (string, int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.book, p.number
}

func (p *onePage) Done(uses []store.Use, _ int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.told = append(p.told, uses...); errors.Is(err, store.ErrBookClosed) {
		p.book += "+"
	}
}

func (p *onePage) Hold() {}

func (p *onePage) Release(uses []store.Use) { p.Done(uses, 0, nil) }

func keepBook(s *Store) *onePage {
	page := &onePage{book: "book", number: 1}
	s.KeepBooks(page)
	return page
}

func billed(op store.Op) store.Op {
	for i := range op.Gates {
		op.Gates[i].Bill = "bill of " + op.Gates[i].Key
	}
	return op
}

// adoptAll reads and forgets every book, and returns the use on its pages.
func adoptAll(t *testing.T, s *Store) (uses []store.Use) {
	for partition := range s.Partitions() {
		books, err := s.CloseAbandoned(t.Context(), partition, 0)
		testenv.Must(t, err)
		for _, book := range books {
			for page := int64(-1); page != 0; {
				page, err = s.ReadFirstPage(t.Context(), partition, book, func(some []store.Use) { uses = append(uses, some...) })
				testenv.Must(t, errors.Join(err, s.Forget(t.Context(), partition, book, page)))
			}
		}
	}
	return uses
}

func TestTheBooksHoldWhatTheirOwnerWasToldAndWhatTheCallersWereAdmitted(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]*Store{
		"single":  open(t, testenv.StartRedis(t).URL, Single, 1),
		"cluster": open(t, testenv.StartRedisCluster(t)[0].URL, Cluster, 4),
	} {
		page, random, want := keepBook(s), rand.New(rand.NewPCG(1, 2)), map[string]int64{}
		for round := range 150 {
			page.number = int64(1 + round/100)
			ops := make([]store.Op, 1+random.IntN(6))
			for i := range ops {
				id := random.IntN(200)
				op := billed(checkOp(400, fmt.Sprint("a:", id%3), fmt.Sprint("b:", id%5), "shadow:0"))
				op.Gates[2].Shadow, op.Gates[2].Capacity = true, 50
				for j := range op.Gates {
					op.Gates[j].Algorithm, op.Gates[j].Amount = store.FixedWindow, random.Int64N(20)
				}
				if id < 60 {
					op.ID, op.KeepMS, op.Kind = fmt.Sprint(id), 600_000, []store.Kind{store.Check, store.Check, store.Settle, store.Void}[random.IntN(4)]
				}
				ops[i] = op
			}
			for i, result := range s.Apply(t.Context(), testenv.Epoch.Add(time.Duration(round)*time.Second), ops) {
				testenv.Must(t, result.Err)
				for _, use := range store.AppendUse(nil, &ops[i], &result) {
					want[use.Bill] += use.Amount
				}
			}
		}
		byTime := func(uses []store.Use) (sums map[store.Use]int64, totals map[string]int64) {
			sums, totals = map[store.Use]int64{}, map[string]int64{}
			for _, use := range uses {
				sums[store.Use{Bill: use.Bill, Counter: use.Counter, CheckedMS: use.CheckedMS}] += use.Amount
				totals[use.Bill] += use.Amount
			}
			return sums, totals
		}
		told, _ := byTime(page.told)
		found, totals := byTime(adoptAll(t, s))
		if !reflect.DeepEqual(found, told) || !reflect.DeepEqual(totals, want) || len(want) != 9 {
			t.Errorf("%s: the books hold %v, want %v; equal to what the owner was told: %v", name, totals, want, reflect.DeepEqual(found, told))
		}
		if left := adoptAll(t, s); len(left) > 0 {
			t.Errorf("%s: %d uses were not forgotten", name, len(left))
		}
	}
}

func TestABatchInDoubtIsBilledIfItRanAndOtherwiseNeverRuns(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, testenv.StartRedis(t).URL, Single, 1), t.Context()
	s.stopProbing()
	p, page := s.partitions[0], keepBook(s)
	for i, ran := range []bool{false, true} {
		from, ops := newSender(keyPrefix, ""), []store.Op{billed(checkOp(10, "rule:a"))}
		if from.pack(testenv.Epoch, ops); ran {
			_, err := from.apply(ctx, p.client, testenv.Epoch, ops, "book", 1)
			testenv.Must(t, err)
		}
		doubt := store.DoubtsIn(p.doubt(from, page, testenv.Epoch, ops, errBadReply).results()[0].Err)[0]
		testenv.Must(t, p.endDoubts(ctx))
		from.sequence--
		if _, err := from.apply(ctx, p.client, testenv.Epoch, ops, "book", 1); (err == nil) != ran {
			t.Errorf("ran %v; arriving after its doubt has ended: %v", ran, err)
		}
		page.told = slices.DeleteFunc(page.told, func(use store.Use) bool { return use.Amount == 0 })
		if late := doubt.Outcome(); len(late.Counters) != i || len(late.Uses) != i || !slices.Equal(adoptAll(t, s), page.told) {
			t.Errorf("ran %v: the outcome is %+v, and the page has %+v", ran, late, page.told)
		}
	}
}

func TestAPageNamesWhatAFormerPrimaryMayStillWriteOnIt(t *testing.T) {
	t.Parallel()
	former, successor := open(t, testenv.StartRedis(t).URL, Single, 1), open(t, testenv.StartRedis(t).URL, Single, 1)
	successor.stopProbing()
	page, from, ops := keepBook(successor), newSender(keyPrefix, ""), []store.Op{billed(checkOp(10, "rule:a"))}
	from.pack(testenv.Epoch, ops)
	doubtful := successor.partitions[0].doubt(from, page, testenv.Epoch, ops, errBadReply)
	testenv.Must(t, successor.partitions[0].endDoubts(t.Context()))
	from.sequence--
	_, err := from.apply(t.Context(), former.client, testenv.Epoch, doubtful.ops, "book", 1)
	testenv.Must(t, err)
	late := adoptAll(t, former)[0]
	if want := (store.Use{Bill: late.Bill, Counter: late.Counter, CheckedMS: late.CheckedMS}); !slices.Equal(page.told, []store.Use{want}) {
		t.Errorf("the page has %+v, want %+v", page.told, want)
	}
}

func TestAnOwnerThatWakesWritesNothingInItsClosedBook(t *testing.T) {
	t.Parallel()
	s, op := open(t, testenv.StartRedis(t).URL, Single, 1), billed(checkOp(10, "rule:a"))
	page := keepBook(s)
	one(t, s, testenv.Epoch, op)
	if books, _ := s.CloseAbandoned(t.Context(), 0, time.Hour); len(books) > 0 {
		t.Errorf("closed %v, whose owner is alive", books)
	}
	first := adoptAll(t, s)
	if used := one(t, s, testenv.Epoch, op).Usage[0].Used; used != 2 || page.book != "book+" {
		t.Errorf("the counter holds %d, and the book is %q", used, page.book)
	}
	if found := slices.Concat(first, adoptAll(t, s)); !reflect.DeepEqual(found, page.told) || len(found) != 2 {
		t.Errorf("found %+v, want %+v", found, page.told)
	}
}

// These bytes are a check of 3 and a settlement of 5 down to 2. Every later release has to read them.
const entryFormat1 = "\x01\x07\x00\x00\x00\x00\x00" + "\x01\x00\x00\x00s\x01\x00\x00\x00\x00\x00" + "\x0a\x00\x00\x00\x01\x00\x00\x00b\x01\x00\x00\x00c" +
	"\x26\x00\x00\x00" + "\x01\x00\x00\x01\x00\x00\x00\x03\x00\x00\x00\x00\x00" +
	"\x02\x00\x00\x03\x00\x00\x00\x02\x00\x00\x00\x00\x00\x09\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" +
	"\x64\x00\x00\x00\x00\x00" + "\x03\x00\x00\x00\x04\x00\x00" + "\x00\x00\x00\x00" + "\x24\x00\x00\x00\x02\x00\x00\x1d\x00\x00\x00" +
	"\x01\xff\x00\x00\x00\x00\x00\x00" + "\x09\x00\x00\x00\x00\x00\x05\x00\x00\x00\x00\x00\x32\x00\x00\x00\x00\x00\x08\x00\x00"

func TestReadsAnEntryOfFormat1(t *testing.T) {
	want := []store.Use{
		{Bill: "b", Counter: "c", Amount: 3, CheckedMS: 100, CountedMS: 100, Generation: 4},
		{Bill: "b", Counter: "c", Amount: -3, CheckedMS: 50, CountedMS: 50, Generation: 8},
	}
	if page, uses, ok := readEntry(entryFormat1); !ok || page != 7 || !slices.Equal(uses, want) {
		t.Errorf("page %d has %+v; whole: %v", page, uses, ok)
	}
}

func FuzzReadEntry(f *testing.F) {
	f.Add(entryFormat1, uint(60))
	f.Fuzz(func(t *testing.T, entry string, cut uint) {
		if _, uses, _ := readEntry(entry); len(uses) > len(entry) {
			t.Errorf("read %d uses", len(uses))
		}
		if _, _, ok := readEntry(entryFormat1[:cut%uint(len(entryFormat1))]); ok {
			t.Error("read a part of an entry")
		}
	})
}

func TestAPartitionShowsThatItWasEmptiedOrRolledBack(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t, "--dir", t.TempDir()), t.Context()
	s := open(t, server.URL, Single, 1)
	expect := func(s *Store, want store.Damage) (got store.Condition) {
		t.Helper()
		testenv.Eventually(t, "Redis to answer", func() bool {
			var err error
			got, err = s.Inspect(ctx, 0)
			return err == nil
		})
		if got.Damage != want {
			t.Fatalf("got %v, want %v", got.Damage, want)
		}
		return got
	}
	emptied := expect(s, store.Emptied)
	testenv.Must(t, s.MarkWhole(ctx, 0, emptied))
	earlier := server.Client.Get(ctx, keyPrefix+markKey).Val()
	expect(s, store.Whole)
	server.Client.Set(ctx, keyPrefix+markKey, earlier, 0)
	rolledBack := expect(s, store.RolledBack)
	testenv.Must(t, s.MarkWhole(ctx, 0, emptied))
	expect(s, store.RolledBack)
	testenv.Must(t, errors.Join(s.MarkWhole(ctx, 0, rolledBack), server.Client.Save(ctx).Err()))
	server.Kill()
	server.Start()
	expect(open(t, server.URL, Single, 1), store.RolledBack) // A process that has seen nothing can tell too.
}

func leaseOp(key string) store.Op {
	gate := store.Gate{Key: key, Amount: 1, Quota: store.Quota{Algorithm: store.Leases, Limit: 1, Capacity: 1, WindowMS: 1000}}
	return store.Op{Kind: store.Acquire, ID: "lease", Gates: []store.Gate{gate}}
}

func TestAnOperationThatBreaksAScriptFailsAlone(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s, broken := open(t, server.URL, Single, 1), billed(checkOp(10, "rule:broken"))
	keepBook(s)
	server.Client.Set(t.Context(), keyPrefix+bookPrefix+"book", "not a book", 0)
	server.Client.Set(t.Context(), keyPrefix+"rule:changed", "a counter", 0)
	good := checkOp(10, "rule:a")
	results := s.Apply(t.Context(), testenv.Epoch, []store.Op{good, good, broken, leaseOp("rule:changed"), good})
	for i, result := range results {
		if (result.Err != nil) != (i == 2) || result.OK == (i == 2) {
			t.Errorf("operation %d: %+v", i, result)
		}
	}
	if used := one(t, s, testenv.Epoch, good).Usage[0].Used; used != 4 || s.Outage() != nil {
		t.Errorf("%d used, want 4; outage: %v", used, s.Outage())
	}
}

func TestChecksStandIfTheLeasesAfterThemFail(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, server.URL, Single, 1)
	s.stopProbing()
	testenv.Must(t, server.Client.Do(t.Context(), "ACL", "SETUSER", "default", "-zcard").Err())
	results := s.Apply(t.Context(), testenv.Epoch, []store.Op{checkOp(10, "rule:a"), leaseOp("rule:b")})
	if !results[0].OK || !errors.Is(results[1].Err, store.ErrDenied) {
		t.Errorf("got %+v", results)
	}
}

func TestTheScriptsWordHoldsWhereTheReplayDiffers(t *testing.T) {
	full, roomy := checkOp(1, "rule:full"), checkOp(10, "rule:roomy")
	ops, s, now := []store.Op{roomy, full, roomy}, newSender(keyPrefix, ""), testenv.Epoch.UnixMilli()
	s.pack(testenv.Epoch, ops)
	counter := func(used int64) string {
		return string(packed{formatVersion}.number(3, 0).number(6, now).number(6, used).number(6, 0).number(6, 0).number(6, now))
	}
	refusesTheFirst := string(packed{}.number(6, 1).number(6, now).number(3, 1).number(3, 0).number(3, 1))
	results, err := s.replay(refusesTheFirst+counter(5)+counter(1), ops)
	testenv.Must(t, err)
	if !errors.Is(results[0].Err, errDisputed) || !results[1].OK || results[1].Usage[0].Remaining != 0 || results[2].Usage[0].Used != 6 {
		t.Errorf("got %+v", results)
	}
}

func TestAMissingPermissionIsNamed(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	running := open(t, server.URL, Single, 1)
	testenv.Must(t, server.Client.Do(t.Context(), "ACL", "SETUSER", "default", "-zcount", "-info").Err())
	_, err := Open(Config{URL: server.URL, Mode: Single, Partitions: 1, Timeout: testenv.Patience, Logger: zap.NewNop()})
	if !errors.Is(err, store.ErrDenied) || !strings.Contains(err.Error(), "+info +zcount") {
		t.Errorf("got %v", err)
	}
	testenv.Eventually(t, "the running store to notice", func() bool {
		return errors.Is(running.Apply(t.Context(), testenv.Epoch, []store.Op{checkOp(10, "rule:a")})[0].Err, store.ErrDenied)
	})
}
