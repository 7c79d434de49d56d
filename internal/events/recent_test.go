package events

import "testing"

func TestASetKeepsTheLatestKeysAndForgetsTheRest(t *testing.T) {
	const least, repeated = 10, -1
	set := NewRecent[int](least)
	set.Add(repeated)
	for key := range 100 {
		if set.Add(key) {
			t.Errorf("%d was held before it was added", key)
		}
		if key%5 == 0 && !set.Add(repeated) {
			t.Errorf("a key that is added again and again was forgotten by %d", key)
		}
		if !set.Has(max(0, key-least/2)) || (key >= 2*least && set.Has(key-2*least)) {
			t.Errorf("after %d the set holds %v and %v", key, set.current, set.previous)
		}
	}
}
