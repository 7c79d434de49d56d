package route

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// candidate is a match, with the rules that its check would meet.
type candidate struct {
	Match
	policy.Resolution
	policy *policy.Policy
}

// withoutCovered drops each match that would charge nothing beyond what another charges. So an odd
// spelling is not charged twice without need, and a reading that is exempt never stands alone.
func (t *Table) withoutCovered(matches []Match) ([]Match, error) {
	// Of two matches that charge the same, the later stays, so the more particular go last.
	slices.SortStableFunc(matches, func(a, b Match) int { return cmp.Compare(a.particularity(), b.particularity()) })
	var kept []candidate
	for _, match := range matches {
		next, err := t.resolve(match)
		if err != nil {
			return nil, err
		}
		kept = slices.DeleteFunc(kept, next.covers)
		if !slices.ContainsFunc(kept, func(earlier candidate) bool { return earlier.covers(next) }) {
			kept = append(kept, next)
		}
	}
	matches = matches[:0]
	for i, c := range kept {
		if c.needsProxy() && i < len(kept)-1 {
			return nil, errors.New("the path can be read as two different routes; write it without encoding, dot segments or doubled slashes")
		}
		matches = append(matches, c.Match)
	}
	return matches, nil
}

func (m Match) needsProxy() bool { return m.Route.Stream || m.Route.MCP || m.Route.IsLLM() }

func (m Match) particularity() int {
	switch {
	case m.needsProxy():
		return 2
	case m.IsRouted():
		return 1
	default:
		return 0
	}
}

// ChargedAlike says whether the rules make no difference between two checks.
func (t *Table) ChargedAlike(one, other subjects.Check) bool {
	a, errA := t.resolve(Match{unrouted, one})
	b, errB := t.resolve(Match{unrouted, other})
	return errA == nil && errB == nil && a.covers(b) && b.covers(a)
}

// resolve goes by the policy file alone, since the gateway does not follow operators' live changes.
func (t *Table) resolve(match Match) (candidate, error) {
	encoded, _ := json.Marshal(match.Check) // Strings, numbers and collections of them always encode.
	request, err := check.Parse(encoded)
	if err != nil {
		return candidate{}, err
	}
	resolution, err := t.policy.Resolve(request, false, new(overrides.Set), time.Time{})
	if err == nil && t.leaseRules != nil {
		request.Node = "any"
		leased, _ := t.policy.Resolve(request, true, new(overrides.Set), time.Time{}) // It fails only where the first does.
		resolution.Gates, resolution.Unmet = append(resolution.Gates, leased.Gates...), append(resolution.Unmet, leased.Unmet...)
	}
	return candidate{match, resolution, t.policy}, err
}

// hasAllThatIsFilledIn says whether a match has the fields that another took from the request, and counts its units alike.
func (m Match) hasAllThatIsFilledIn(other Match) bool {
	for field, source := range other.Route.Fields {
		if m.Route.Fields[field] != source {
			return false
		}
	}
	for unit, statuses := range other.Route.Count {
		if !slices.Equal(m.Route.Count[unit], statuses) {
			return false
		}
	}
	return true
}

// covers says whether charging c does all that charging other would.
func (c candidate) covers(other candidate) bool {
	// An MCP route's own check is not always charged, and no other route takes a stream's lease.
	if (c.Route.MCP || other.needsProxy()) && other.Route != c.Route {
		return false
	}
	// A rule may count a field or a unit only once the limiter has added a tenant's tier, or a key's owner.
	if !c.hasAllThatIsFilledIn(other.Match) {
		return false
	}
	if c.Bypass != nil && other.Bypass == nil {
		return false // A bypass also lets a caller past an operator's block.
	}
	if other.Bypass == nil && c.policy.KeyMayTellApart(c.Call.Request, other.Call.Request) {
		return false
	}
	for _, rule := range other.Unmet {
		if !slices.Contains(c.Unmet, rule) {
			return false
		}
	}
	for _, theirs := range other.Gates {
		if !slices.ContainsFunc(c.Gates, func(ours policy.Gate) bool { return ours.Counter == theirs.Counter && ours.Amount >= theirs.Amount }) {
			return false
		}
	}
	return true
}
