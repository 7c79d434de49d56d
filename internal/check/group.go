package check

import (
	"strconv"
	"time"
)

// GroupHeader is the NATS header that makes a batch a [Group]. The gateway sends it for a request of Envoy's.
const GroupHeader = "Weir-Group"

const spentGroup = "spent"

// Group holds the terms of a batch whose checks are charged all or none. They cannot have ids.
type Group struct {
	// Spent says that the amounts have been used already, so they are charged even if they do not fit.
	Spent bool
	// MaxDelay, if set, is the longest that the caller can wait for its turn in a leaky bucket.
	MaxDelay time.Duration
}

// String is the value of [GroupHeader]: "spent", or else MaxDelay in nanoseconds.
func (g Group) String() string {
	if g.Spent {
		return spentGroup
	}
	return strconv.FormatInt(int64(g.MaxDelay), 10)
}

// ParseGroup reads the value of [GroupHeader]. It returns nil for an empty one.
func ParseGroup(header string) *Group {
	if header == "" {
		return nil
	}
	maxDelay, _ := strconv.ParseInt(header, 10, 64) // Any other text sets no bound.
	return &Group{Spent: header == spentGroup, MaxDelay: time.Duration(maxDelay)}
}
