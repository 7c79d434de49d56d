package client

import (
	"context"

	"github.com/weir/weir/subjects"
)

// Usage says how much a caller has used under each rule that counts per the given fields, such as
// Tenant or User. The check needs no Resource, and nothing is charged.
//
// It never fails open: if Weir or its store cannot be reached, the error wraps [ErrUnreachable].
func (c *Client) Usage(ctx context.Context, identity subjects.Check) ([]subjects.RuleUsage, error) {
	reply, err := decode[subjects.UsageReply](c.request(ctx, subjects.UsageSubject, encode(&identity), c.cfg.Timeout))
	if err == nil && reply.Usage == nil {
		err = errNotFromWeir
	}
	return reply.Usage, err
}
