package meter

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

func TestUseAfterAnOutageGoesInABookOfItsOwn(t *testing.T) {
	all := &books{newTable: func() *table { return nil }}
	all.byPartition = []*book{{books: all, name: "first", held: map[string]heldPages{}}}
	bookAfter := func(outages int64) string {
		name, _ := all.Open(0, outages).Name()
		return name
	}
	before, after, later := bookAfter(0), bookAfter(1), bookAfter(1)
	if before != "first" || after == before || later != after {
		t.Errorf("the books are %q, then %q after an outage, and then %q", before, after, later)
	}
}

// silentBook is a store in which one book looks abandoned.
type silentBook struct {
	store.Shared
	name string
}

var errRead = errors.New("the book was read")

func (s silentBook) CloseAbandoned(context.Context, int, time.Duration) ([]string, error) {
	return []string{s.name}, nil
}

func (silentBook) ReadFirstPage(context.Context, int, string, func([]store.Use)) (int64, error) {
	return 0, errRead
}

func TestABookIsAdoptedOnlyOnceItsOwnerDoesNotAnswerForIt(t *testing.T) {
	nc, newTable := testenv.StartNATS(t).Connect(), func() *table { return nil }
	owner := &books{owner: "0123456789", newTable: newTable}
	owner.byPartition = []*book{{books: owner, name: owner.newName(), held: map[string]heldPages{}}}
	name, _ := owner.Open(0, 0).Name()
	owning, err := rpc.Handle(nc, ownerPrefix+owner.owner, owner.holds)
	testenv.Must(t, err)
	adopts := func(name string) bool {
		adopter := &Meter{Config: Config{NATS: nc, Pace: PaceOf(testenv.Patience)}}
		return errors.Is(adopter.adopt(t.Context(), &book{books: &books{shared: silentBook{name: name}, newTable: newTable}}), errRead)
	}
	held, letGo := adopts(name), adopts(owner.newName())
	testenv.Must(t, owning.Unsubscribe())
	if orphan := adopts(name); held || !letGo || !orphan {
		t.Errorf("adopted: a book that its owner holds %v, one that it has let go %v, and one with no owner %v", held, letGo, orphan)
	}
}
