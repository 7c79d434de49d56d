package events

// Recent holds the keys that were added most recently. It is not safe for concurrent use.
type Recent[Key comparable] struct {
	least             int
	current, previous map[Key]struct{}
}

// NewRecent returns a set that holds at least the last so many keys added, and at most twice as many.
func NewRecent[Key comparable](least int) *Recent[Key] {
	return &Recent[Key]{least: least, current: map[Key]struct{}{}}
}

// Has says whether the set holds a key.
func (s *Recent[Key]) Has(key Key) bool {
	_, inCurrent := s.current[key]
	_, inPrevious := s.previous[key]
	return inCurrent || inPrevious
}

// Add makes a key the most recent, and says whether the set held it already.
func (s *Recent[Key]) Add(key Key) (held bool) {
	if _, inCurrent := s.current[key]; inCurrent {
		return true
	}
	_, held = s.previous[key]
	if len(s.current) == s.least {
		s.previous, s.current = s.current, map[Key]struct{}{}
	}
	s.current[key] = struct{}{}
	return held
}
