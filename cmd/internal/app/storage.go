package app

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/weir/weir/internal/bus/streams"
)

// storageBytes reads --storage. It returns 0 if the flag is not given.
func (c *Config) storageBytes() (int64, error) {
	if c.Storage == "" {
		return 0, nil
	}
	size, err := humanize.ParseBytes(strings.TrimSpace(c.Storage))
	switch {
	// The library drops commas, and would read 1,5GiB as 15GiB.
	case err != nil || size > math.MaxInt64 || strings.Contains(c.Storage, ","):
		return 0, fmt.Errorf("--storage: %q is not a size such as 2GiB, 1.5GB or 512Mi", c.Storage)
	case size < streams.MinBudget:
		return 0, fmt.Errorf("--storage: must be at least %dMiB", streams.MinBudget>>20)
	}
	return int64(size), nil
}
