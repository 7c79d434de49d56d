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

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

const (
	maxRecipients   = 10_000
	maxPayloadBytes = 64 << 10
)

// request is a [subjects.Broadcast] in the looser form that is accepted, where a recipient may be an integer.
type request struct {
	Check      json.RawMessage `json:"check"`
	Recipients []rpc.ID        `json:"recipients"`
	Payload    json.RawMessage `json:"payload"`
}

// validBroadcast is a request that has been checked, but not yet charged.
type validBroadcast struct {
	job
	// key is the same each time the same broadcast is sent.
	key string
	// charge is the caller's check, with the key as its id. It is kept as raw JSON, because a [subjects.Check]
	// cannot tell a cost of 0 from no cost.
	charge map[string]json.RawMessage
}

// parse calls tenantOfKey for a check that has an API key in place of a tenant.
func parse(data []byte, tenantOfKey func(*check.Request) (string, error)) (*validBroadcast, error) {
	r, err := rpc.Decode[request](data)
	if err != nil {
		return nil, err
	}
	if rpc.Absent(r.Check) {
		return nil, rpc.BadRequest("check: is required")
	}
	publisher, err := check.Parse(r.Check)
	if fault, ok := errors.AsType[*subjects.Error](err); ok {
		return nil, rpc.Errorf(fault.Code, "in the check, %s", fault.Message)
	}
	if publisher.Tenant == "" && publisher.APIKey != "" {
		if publisher.Tenant, err = tenantOfKey(publisher); err != nil {
			return nil, err
		}
	}
	recipients, recipientsErr := distinct(r.Recipients)
	if err := cmp.Or(rpc.ID(publisher.ID).Required("check.id"), rpc.ID(publisher.Tenant).Required("check.tenant"),
		recipientsErr, rpc.CheckSize("payload", len(r.Payload), maxPayloadBytes)); err != nil {
		return nil, err
	}
	if rpc.Absent(r.Payload) {
		return nil, rpc.BadRequest("payload: is required")
	}
	b := &validBroadcast{job: job{ID: publisher.ID, Tenant: publisher.Tenant, Recipients: recipients, payload: r.Payload}}
	if b.key, err = broadcastKey(publisher, &b.job); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(r.Check, &b.charge); err != nil {
		return nil, err
	}
	b.charge["id"] = json.RawMessage(`"broadcast-` + b.key + `"`)
	return b, nil
}

// distinct sorts the recipients and drops the repeats.
func distinct(written []rpc.ID) ([]string, error) {
	recipients := make([]string, len(written))
	for i, recipient := range written {
		if recipient == "" || len(recipient) > check.MaxIDBytes {
			return nil, recipient.Required(fmt.Sprintf("recipients[%d]", i))
		}
		recipients[i] = string(recipient)
	}
	slices.Sort(recipients)
	recipients = slices.Compact(recipients)
	switch {
	case len(recipients) == 0:
		return nil, rpc.BadRequest("recipients: name at least one")
	case len(recipients) > maxRecipients:
		return nil, rpc.Errorf(subjects.TooLarge, "recipients: %d is more than the %d allowed", len(recipients), maxRecipients)
	}
	return recipients, nil
}

// broadcastKey hashes what makes a broadcast the same as another. It leaves out what may change by accident when
// one is sent again: the publisher's address and node, and the payload's spacing and order of members.
func broadcastKey(publisher *check.Request, j *job) (string, error) {
	payload := jsontext.Value(j.payload).Clone()
	if err := payload.Format(jsontext.ReorderRawObjects(true)); err != nil {
		return "", rpc.BadRequest("payload: %.200v", err)
	}
	kind, principal := publisher.Principal()
	var framed []byte
	for _, part := range slices.Concat([]string{j.Tenant, kind, principal, j.ID, string(payload)}, j.Recipients) {
		framed = check.AppendFramed(framed, part)
	}
	sum := sha256.Sum256(framed)
	return hex.EncodeToString(sum[:16]), nil
}
