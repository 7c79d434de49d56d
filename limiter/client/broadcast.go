package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/weir/weir/subjects"
)

// broadcastTimeout allows for Weir storing the broadcast before it answers.
const broadcastTimeout = 10 * time.Second

// Broadcast charges the publisher once and, if that is allowed, has Weir notify every recipient. The
// check needs a Tenant, and its Resource defaults to broadcast.send.
//
// It never fails open, since nothing would be delivered: after at most 10 s the error wraps
// [ErrUnreachable]. To be able to send it again safely, give the check an ID of your own.
func (c *Client) Broadcast(ctx context.Context, broadcast subjects.Broadcast) (subjects.Decision, error) {
	broadcast.Check = withID(broadcast.Check)
	broadcast.Check.Resource = cmp.Or(broadcast.Check.Resource, "broadcast.send")
	var request bytes.Buffer
	encoder := json.NewEncoder(&request)
	encoder.SetEscapeHTML(false) // Escaping could make a payload of legal size too large.
	if err := encoder.Encode(broadcast); err != nil {
		return subjects.Decision{}, &subjects.Error{Code: subjects.BadRequest, Message: "payload: " + err.Error()}
	}
	return decisionOf(decode[*checkReply](c.request(ctx, subjects.BroadcastSubject, request.Bytes(), broadcastTimeout)))
}
