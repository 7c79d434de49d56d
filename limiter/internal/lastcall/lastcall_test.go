package lastcall

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

func second(n int) time.Time { return time.Unix(1_800_000_000+int64(n), 0) }

// ask uses the resource for the check's text.
func ask(t *Table, c subjects.Check, allowed bool, at int) {
	t.Remember(&check.Request{Check: c}, []byte(c.Resource), false, &subjects.Decision{Allowed: allowed}, second(at))
}

func textsOf(t *Table, user string, at int) (texts []string) {
	calls, _ := t.Find(func(c Caller) bool { return c.User == user }, 10, second(at))
	for _, call := range calls {
		texts = append(texts, call.Text)
	}
	return texts
}

func TestARefusalOutlastsTheCallsThatPass(t *testing.T) {
	table := New()
	ask(table, subjects.Check{User: "ada", Resource: "list"}, true, 0)
	ask(table, subjects.Check{User: "ada", Resource: "post"}, false, 1)
	for at := 2; at < 100; at++ {
		ask(table, subjects.Check{User: "ada", Resource: "search"}, true, at)
		ask(table, subjects.Check{User: "ada", Resource: "read"}, true, at+1)
	}
	if got, want := textsOf(table, "ada", 100), []string{"read", "post", "search", "list"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := textsOf(table, "ada", 3700); got != nil {
		t.Errorf("after an hour: %q", got)
	}
}

func TestNothingOfACallStaysInMemoryPastItsHour(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := New()
		go table.Sweep(t.Context(), time.Now)
		remember := func(user, text, address string) {
			request := &check.Request{Check: subjects.Check{User: user}, Addr: netip.MustParseAddr(address)}
			table.Remember(request, []byte(text), false, &subjects.Decision{Allowed: true}, time.Now())
		}
		remember("ada", "her token", "192.0.2.1")
		remember("bob", "a longer call, with his account", "192.0.2.2")
		time.Sleep(30 * time.Minute)
		remember("bob", " again", "192.0.2.3")
		time.Sleep(31 * time.Minute)
		synctest.Wait()

		var held []string
		var places int32
		for i := range table.sets {
			for _, e := range table.sets[i].entries {
				if e.data != nil || e.addr.IsValid() {
					held = append(held, strings.TrimRight(string(e.data[:cap(e.data)]), "\x00"), e.addr.String())
				}
			}
		}
		for i := range table.held {
			places += table.held[i].Load()
		}
		if want := []string{"bob again", "192.0.2.3"}; !slices.Equal(held, want) || places != 1 {
			t.Errorf("%d places hold %q, want only %q", places, held, want)
		}
	})
}

func TestOneCallerKeepsFewCallsAndNoLongOne(t *testing.T) {
	table := New()
	for at := range 50 {
		ask(table, subjects.Check{User: "ada", Resource: fmt.Sprint(at)}, true, at)
	}
	ask(table, subjects.Check{User: "ada", Resource: strings.Repeat("x", MaxBytes)}, true, 50)
	if got, want := textsOf(table, "ada", 50), []string{"", "49", "48", "47"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAFloodOfCallersPushesOutOnlyItsOwn(t *testing.T) {
	const quiet = 2000
	for name, flooder := range map[string]func(int) subjects.Check{
		"a tenant's users": func(i int) subjects.Check { return subjects.Check{Tenant: "loud", User: fmt.Sprint(i)} },
		"made-up keys":     func(i int) subjects.Check { return subjects.Check{APIKey: fmt.Sprint(i)} },
		"addresses":        func(i int) subjects.Check { return subjects.Check{Tenant: "quiet", IP: fmt.Sprint(i)} },
	} {
		table := New()
		for i := range quiet {
			ask(table, subjects.Check{Tenant: "quiet", User: fmt.Sprint("q", i)}, true, 0)
		}
		for i := range 5 * setCount * setSize {
			ask(table, flooder(i), true, 1)
		}
		_, kept := table.Find(func(c Caller) bool { return strings.HasPrefix(c.User, "q") }, 1, second(2))
		_, all := table.Find(func(Caller) bool { return true }, 1, second(2))
		// A few share a set with so many others that they must go before the flood has grown to be the largest.
		if kept < quiet-10 || all != setCount*setSize {
			t.Errorf("%s: %d of the quiet tenant's %d are kept, among %d", name, kept, quiet, all)
		}
	}
}

func BenchmarkRemember(b *testing.B) {
	for _, users := range []int{1000, 1_000_000} {
		b.Run(fmt.Sprint("users=", users), func(b *testing.B) {
			table, text, now := New(), make([]byte, 150), time.Now()
			requests := make([]check.Request, users)
			for i := range requests {
				requests[i].Check = subjects.Check{Tenant: fmt.Sprint("tenant-", i%100), User: fmt.Sprint("user-", i), Resource: "mcp.tool.search"}
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				table.Remember(&requests[i%users], text, false, &subjects.Decision{Allowed: true}, now)
			}
		})
	}
}
