package webhook

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/weir/weir/subjects"
)

var errInFlight = errors.New("an attempt is running")

// Status says what has happened to a webhook. If Weir knows none by that id, the error is a
// [*subjects.Error] with the code [subjects.UnknownID].
func (p Publisher) Status(ctx context.Context, ref subjects.WebhookRef) (status subjects.WebhookStatus, err error) {
	data, _ := json.Marshal(ref) // Strings always encode.
	err = p.whileUnavailable(ctx, func() error { return p.request(ctx, subjects.WebhookStatusSubject, data, &status) })
	return status, err
}

// Cancel withdraws a webhook that is pending or retrying. If an attempt at it is running, Cancel waits for
// that to end, within the publisher's patience, and cancels the webhook if it failed. A webhook that could
// not be cancelled is no error: the reply gives its state.
func (p Publisher) Cancel(ctx context.Context, ref subjects.WebhookRef) (reply subjects.Cancelled, err error) {
	data, _ := json.Marshal(ref) // Strings always encode.
	err = p.whileUnavailable(ctx, func() error {
		reply = subjects.Cancelled{}
		if err := p.request(ctx, subjects.WebhookCancelSubject, data, &reply); err != nil || !reply.InFlight {
			return err
		}
		return errInFlight
	})
	if errors.Is(err, errInFlight) {
		err = nil
	}
	return reply, err
}
