package check

import (
	"slices"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// Nearly every compact check is valid and needs little normalising. Any other is turned into JSON and parsed as
// that, so both forms give the same request or the same error, and the errors are worded in one place.

// maxOrdinaryBytes is the size up to which a compact check's JSON is sure to be within its bound too.
const maxOrdinaryBytes = subjects.MaxCheckBytes / 8

// Group holds the terms on which several checks are charged all or none. Such checks cannot have ids.
type Group = compact.Terms

func malformed(what string) error {
	return &subjects.Error{Code: subjects.BadRequest, Message: what + ": is neither JSON nor in the compact form"}
}

// ParseAnyForm is [Parse] for a check that may be in the compact form.
func ParseAnyForm(text []byte) (*Request, error) {
	if !compact.Is(text) || len(text) > subjects.MaxCheckBytes {
		return Parse(text)
	}
	c := spareRequests.Get().(*Request)
	*c = Request{}
	longest, ok := compact.ReadCheck(text, &c.Check)
	switch {
	case !ok:
		return nil, malformed("check")
	case len(text) > maxOrdinaryBytes || longest > MaxValueBytes || !c.finishOrdinary():
		return Parse(compact.AsJSON(text))
	}
	return c, nil
}

// ParseSettlementInAnyForm is [ParseSettlement] for a settlement that may be in the compact form.
func ParseSettlementInAnyForm(text []byte) (Settlement, error) {
	if !compact.Is(text) || len(text) > maxSettlementBytes {
		return ParseSettlement(text)
	}
	var sent subjects.Settle
	longest, ok := compact.ReadSettlement(text, &sent)
	if !ok {
		return Settlement{}, malformed("settle")
	}
	c := spareRequests.Get().(*Request)
	*c = Request{Check: sent.Check}
	if len(text) > maxOrdinaryBytes || longest > MaxValueBytes || !c.finishOrdinary() ||
		!areOrdinary(sent.Units, isAmount) || (sent.Cost != nil && !isAmount(*sent.Cost)) {
		return ParseSettlement(compact.AsJSON(text))
	}
	return settlementOf(c, sent.Cost, sent.Units)
}

// finishOrdinary normalises a check whose texts are within [MaxValueBytes], and says whether it is an ordinary one.
func (r *Request) finishOrdinary() bool {
	if max(len(r.Tenant), len(r.ID)) > MaxIDBytes || len(r.Intent) > maxIntentBytes || !isAmount(r.Cost) ||
		len(r.Scopes) > maxScopes || slices.Contains(r.Scopes, "") ||
		!areOrdinary(r.Attrs, func(value string) bool { return value != "" }) || !areOrdinary(r.Units, isAmount) {
		return false
	}
	slices.Sort(r.Scopes)
	r.Scopes, r.Account, r.Tier = slices.Compact(r.Scopes), Name(r.Account), Name(r.Tier)
	finisher := readers.Get().(*reader)
	defer readers.Put(finisher)
	finisher.err = nil
	finisher.finishCheck(r)
	return finisher.err == nil
}

func isAmount(n int64) bool { return 0 <= n && n <= MaxAmount }

func areOrdinary[V any](entries map[string]V, isValid func(V) bool) bool {
	if len(entries) == 0 {
		return true
	}
	for name, value := range entries {
		if Name(name) != name || !isValid(value) {
			return false
		}
	}
	return len(entries) <= maxEntries
}

// SplitAnyForm is [SplitBatch] for a batch that may be in the compact form.
func SplitAnyForm(text []byte) ([][]byte, error) {
	if !compact.Is(text) {
		return SplitBatch(text)
	}
	switch parts, ok := compact.Parts(text, subjects.MaxBatch+1); {
	case !ok:
		return nil, malformed("batch")
	case len(parts) > subjects.MaxBatch:
		return nil, errTooManyChecks
	default:
		return parts, nil
	}
}

// SplitGroup returns the terms and the checks of a group, which may have at most room of them.
func SplitGroup(text []byte, room int) (Group, [][]byte, error) {
	switch terms, checks, ok := compact.ReadGroup(text, room+1); {
	case !ok || len(checks) == 0:
		return terms, nil, malformed("batch")
	case len(checks) > room:
		return terms, nil, errTooManyChecks
	default:
		return terms, checks, nil
	}
}
