package events

import (
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// MaxReasonBytes bounds the reason that an operator gives for an act.
const MaxReasonBytes = 256

// BySender is the [Event.By] of an act that the sender of a webhook asked for, and no operator.
const BySender = "(sender)"

// CheckByAndReason returns the error for an operator's request whose by or reason is too long.
func CheckByAndReason(by, reason string) error {
	if len(by) > check.MaxIDBytes {
		return rpc.Errorf(subjects.TooLarge, "by: is up to %d bytes", check.MaxIDBytes)
	}
	if len(reason) > MaxReasonBytes {
		return rpc.Errorf(subjects.TooLarge, "reason: is up to %d bytes", MaxReasonBytes)
	}
	return nil
}

// OperatorAct returns an Admin event that says what was done, by whom and why. The caller adds what
// it was done to.
func OperatorAct(act, by, reason string) Event {
	return Event{Type: Admin, Act: act, By: by, Reason: subjects.Reason(reason)}
}

// AddressFingerprint stands for an address or a network in an Admin event. It is the same for every
// way of writing one, and is empty for text that is neither.
func AddressFingerprint(text string) string {
	network, err := check.ParseNetwork(text)
	if err != nil {
		return ""
	}
	return check.Fingerprint(network.String())
}

// AccountFingerprint stands for an account in an Admin event. It is empty if the account is.
func AccountFingerprint(account string) string {
	if account == "" {
		return ""
	}
	return check.Fingerprint(check.Name(account))
}
