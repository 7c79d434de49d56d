package check

import (
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// ParseAnyForm is [Parse] for a check that may be in the compact form. It gives the same request, or the
// same error, as the check's JSON would.
func ParseAnyForm(text []byte) (*Request, error) {
	if !compact.Is(text) {
		return Parse(text)
	}
	c := spareRequests.Get().(*Request)
	*c = Request{Check: subjects.Check{Cost: 1}}
	if !compact.ReadCheck(text, &c.Check) {
		return nil, &subjects.Error{Code: subjects.BadRequest, Message: "check: is neither JSON nor in the compact form"}
	}
	r := readers.Get().(*reader)
	defer readers.Put(r)
	r.err = nil
	c.Account, c.Tier = Name(c.Account), Name(c.Tier)
	r.bounded("intent", c.Intent, maxIntentBytes) // The form is too short for any other value to pass its bound.
	r.finishCheck(c)
	if r.err != nil {
		return nil, r.err
	}
	return c, nil
}

// SplitAnyForm is [SplitBatch] for a batch that may be in the compact form.
func SplitAnyForm(text []byte) ([][]byte, error) {
	if !compact.Is(text) {
		return SplitBatch(text)
	}
	switch checks, ok := compact.Parts(text, subjects.MaxBatch+1); {
	case !ok:
		return nil, &subjects.Error{Code: subjects.BadRequest, Message: "batch: is neither JSON nor in the compact form"}
	case len(checks) > subjects.MaxBatch:
		return nil, errTooManyChecks
	default:
		return checks, nil
	}
}
