package broadcast

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/field"
	"github.com/weir/weir/subjects"
)

const (
	maxRecipients   = 10_000
	maxPayloadBytes = 64 << 10
)

// request is a [subjects.Broadcast] as any language may write it.
type request struct {
	Check      json.RawMessage `json:"check"`
	Recipients []field.ID      `json:"recipients"`
	Payload    json.RawMessage `json:"payload"`
}

// order is a valid broadcast.
type order struct {
	job
	// key is the same for every sending of the same broadcast.
	key string
	// charge is the caller's check with the key for its id. Its other fields are as they were written,
	// since a cost of 0 would not survive a [subjects.Check].
	charge map[string]json.RawMessage
}

func parse(data []byte) (*order, error) {
	r, err := rpc.Decode[request](data)
	if err != nil {
		return nil, err
	}
	if field.Absent(r.Check) {
		return nil, rpc.Errorf(subjects.BadRequest, "check: is required")
	}
	publisher, err := check.Parse(r.Check)
	if fault, ok := errors.AsType[*subjects.Error](err); ok {
		return nil, rpc.Errorf(fault.Code, "in the check, %s", fault.Message)
	}
	recipients, recipientsErr := distinct(r.Recipients)
	if err := cmp.Or(field.ID(publisher.ID).Require("check.id"), field.ID(publisher.Tenant).Require("check.tenant"),
		recipientsErr, field.Bound("payload", len(r.Payload), maxPayloadBytes)); err != nil {
		return nil, err
	}
	if field.Absent(r.Payload) {
		return nil, rpc.Errorf(subjects.BadRequest, "payload: is required")
	}
	o := &order{job: job{ID: publisher.ID, Tenant: publisher.Tenant, Recipients: recipients, payload: r.Payload}}
	if o.key, err = identify(publisher, &o.job); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(r.Check, &o.charge); err != nil {
		return nil, err
	}
	o.charge["id"] = json.RawMessage(`"broadcast-` + o.key + `"`)
	return o, nil
}

// distinct sorts the recipients and drops the repeats.
func distinct(written []field.ID) ([]string, error) {
	recipients := make([]string, len(written))
	for i, recipient := range written {
		if recipient == "" || len(recipient) > check.MaxIDBytes {
			return nil, recipient.Require(fmt.Sprintf("recipients[%d]", i))
		}
		recipients[i] = string(recipient)
	}
	slices.Sort(recipients)
	switch recipients = slices.Compact(recipients); {
	case len(recipients) == 0:
		return nil, rpc.Errorf(subjects.BadRequest, "recipients: name at least one")
	case len(recipients) > maxRecipients:
		return nil, rpc.Errorf(subjects.TooLarge, "recipients: %d is more than the %d allowed", len(recipients), maxRecipients)
	}
	return recipients, nil
}

// identify leaves out what a resend may change without meaning to: the publisher's address and node,
// and the payload's spacing and order of members.
func identify(publisher *check.Request, j *job) (string, error) {
	payload := jsontext.Value(j.payload).Clone()
	if err := payload.Format(jsontext.ReorderRawObjects(true)); err != nil {
		return "", rpc.Errorf(subjects.BadRequest, "payload: %.200v", err)
	}
	kind, principal := publisher.Principal()
	var framed []byte
	for _, part := range slices.Concat([]string{j.Tenant, kind, principal, j.ID, string(payload)}, j.Recipients) {
		framed = check.AppendFramed(framed, part)
	}
	sum := sha256.Sum256(framed)
	return hex.EncodeToString(sum[:16]), nil
}
