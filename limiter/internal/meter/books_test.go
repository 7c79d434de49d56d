package meter

import "testing"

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
