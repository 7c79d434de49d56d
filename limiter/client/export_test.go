package client

import (
	"context"
	"time"
)

const BatchesInFlight = batchesInFlight

// Waiting counts the checks that have not left yet.
func (c *Client) Waiting() int {
	c.batcher.mu.Lock()
	defer c.batcher.mu.Unlock()
	if c.batcher.open == nil {
		return 0
	}
	return len(c.batcher.open.calls)
}

// SleepWith replaces the client's sleeping.
func (c *Client) SleepWith(sleep func(context.Context, time.Duration) error) { c.sleep = sleep }
