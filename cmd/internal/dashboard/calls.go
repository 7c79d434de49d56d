package dashboard

// A caller's page works out no verdict. It reports those of the limiters, on what the caller last asked them.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
	"github.com/weir/weir/subjects"
)

const (
	// callsWait is how long limiters have to judge a caller's calls. It outlasts their wait for a Redis that hangs.
	callsWait = 2 * time.Second
	// longBacklog is the time to drain from which a tenant's page warns of its webhooks.
	longBacklog = time.Minute
)

// judgedCalls is the answers of all limiters as one. Usage is that of the limiter that had the latest call.
type judgedCalls struct {
	admin.Calls
	// Unheard counts the running limiters that did not answer.
	Unheard int `json:"unheard,omitempty"`
}

func (c *candidate) callsRequest() admin.CallsRequest {
	switch {
	case c.Kind == tenantKind:
		return admin.CallsRequest{Tenant: c.Name}
	case c.Kind == userKind:
		return admin.CallsRequest{User: c.Name}
	case c.Kind == addressKind:
		return admin.CallsRequest{IP: c.Name}
	case c.isGatewaysKey():
		return admin.CallsRequest{APIKey: c.keyDigest}
	default:
		return admin.CallsRequest{Fingerprint: c.Name}
	}
}

func (d *Dashboard) askCalls(ctx context.Context, request admin.CallsRequest) (merged judgedCalls, err error) {
	running := d.countLimiters(ctx)
	ctx, cancel := context.WithTimeout(ctx, callsWait)
	defer cancel()
	answers, err := admin.ListCalls.GatherFrom(ctx, d.ifAllowed, request, cmp.Or(running, math.MaxInt))
	switch {
	case err != nil:
		return merged, err
	case len(answers) == 0 && ctx.Err() != nil:
		return merged, errors.New("no limiter answered in time")
	case len(answers) == 0:
		return merged, nats.ErrNoResponders
	}
	return judgedCalls{mergeCalls(answers), max(running-len(answers), 0)}, nil
}

// countLimiters goes by both the roster and the last poll, since either may lack one that the other knows.
func (d *Dashboard) countLimiters(ctx context.Context) (running int) {
	for _, replica := range cmp.Or(d.roster.read(ctx).Current(), new(admin.Roster)).Replicas {
		if replica.Role == "limiter" && replica.State == admin.Running {
			running++
		}
	}
	return max(running, len(answering(cmp.Or(d.lastPoll(ctx).Current(), new([]replica)))))
}

// mergeCalls lists each different call once: first those that would be refused, and then the latest.
func mergeCalls(answers []admin.Calls) admin.Calls {
	var all []admin.JudgedCall
	var latest time.Time
	merged, omitted := answers[0], 0
	for _, answer := range answers {
		if len(answer.Calls) > 0 && answer.Calls[0].At.After(latest) {
			merged, latest = answer, answer.Calls[0].At
		}
		all, omitted = append(all, answer.Calls...), max(omitted, answer.Total-len(answer.Calls))
	}
	rank := func(call admin.JudgedCall) int {
		if call.Explained != nil && !call.Explained.Decision.Allowed {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(all, func(a, b admin.JudgedCall) int { return cmp.Or(rank(a)-rank(b), b.At.Compare(a.At)) })
	seen := map[string]bool{}
	all = slices.DeleteFunc(all, func(call admin.JudgedCall) bool {
		text, _ := json.Marshal(call.Check) // Plain fields always encode.
		key := fmt.Sprint(call.Lease, rank(call), string(text))
		defer func() { seen[key] = true }()
		return seen[key]
	})
	merged.Calls, merged.Total = append([]admin.JudgedCall{}, first(all, admin.MaxCalls)...), len(all)+omitted
	return merged
}

// tone is how a finding is coloured.
type tone string

const (
	good  tone = "good"
	plain tone = "plain"
	warn  tone = "warn"
	bad   tone = "bad"
)

func worstFirst(a, b tone) int {
	order := []tone{bad, warn, plain, good}
	return slices.Index(order, a) - slices.Index(order, b)
}

// finding is one statement about a subject or the deployment.
type finding struct {
	Tone  tone   `json:"tone"`
	Label string `json:"label"`
	Text  string `json:"text,omitempty"`
}

func (page *subjectPage) findings() []finding {
	found := slices.Concat(page.callFindings(), page.blockFindings(), page.webhookFindings())
	if holds(page.Cooldowns, func(l *cooldownList) bool {
		return slices.ContainsFunc(l.Cooldowns, func(c admin.Cooldown) bool { return !c.Shadow })
	}) {
		found = append(found, finding{warn, "Cooldown", "A caller ignored its waits, and is shut out for a time."})
	}
	if holds(page.Hits, func(h *recentHits) bool { return len(h.Rules) > 0 }) {
		hits, times := page.Hits.Data, int64(0)
		for _, rule := range hits.Rules {
			times += rule.Count
		}
		text := fmt.Sprintf("%s in the last %s, most often by %s.", admin.Plural(times, "refusal"),
			policy.FormatDuration(time.Duration(hits.WindowMS)*time.Millisecond), cmp.Or(hits.Rules[0].Name, "a block"))
		if hits.AtLeast {
			text = "At least " + text
		}
		found = append(found, finding{warn, "Lately", text})
	}
	slices.SortStableFunc(found, func(a, b finding) int { return worstFirst(a.Tone, b.Tone) })
	return found
}

func (page *subjectPage) callFindings() (found []finding) {
	calls := page.Calls.Current()
	if calls == nil {
		return []finding{{plain, "Not known", "The limiters have not said how it would be answered."}}
	}
	var allowed, refused, degraded int
	var lowered string
	for _, call := range calls.Calls.Calls {
		switch explained := call.Explained; {
		case explained == nil:
		case explained.Decision.Degraded:
			degraded++
		case explained.Decision.Allowed:
			allowed++
		default:
			refused++
		}
	}
	for _, use := range calls.Usage {
		if use.Note != "" && use.Used > 0 {
			lowered = cmp.Or(lowered, fmt.Sprintf("The limit of %s is %s, %s.", use.Rule, subjects.FormatAmount(*use.Limit, use.Unit), use.Note))
		}
	}
	listed := len(calls.Calls.Calls)
	switch {
	case refused > 0 && listed == 1:
		found = append(found, finding{bad, "Refused", "Its latest call would be refused now."})
	case refused > 0:
		found = append(found, finding{bad, "Refused", fmt.Sprintf("At least %d of the calls that it has lately made would be refused now.", refused)})
	case listed == 0:
		found = append(found, finding{plain, "Not judged", "No limiter remembers a call of it. They keep calls for up to an hour, and not across a restart."})
	case allowed == listed && calls.Unheard == 0:
		found = append(found, finding{good, "Allowed", "What it last asked would be allowed now."})
	case allowed+degraded < listed:
		found = append(found, finding{plain, "Not known", "Not all of its latest calls could be judged."})
	}
	add := func(applies bool, f finding) {
		if applies {
			found = append(found, f)
		}
	}
	add(degraded > 0, finding{warn, "Not known", "Redis is failing, so its counts cannot be read. Its calls are decided without them."})
	add(calls.Unheard > 0, finding{plain, "Partly known", admin.Plural(calls.Unheard, "limiter") + " did not answer, and may have had other calls."})
	add(lowered != "", finding{warn, "Lowered", lowered})
	add(calls.Source.Warning() != "", finding{warn, "Two policies", calls.Source.Warning()})
	return found
}

// blockFindings tells of blocks even on a subject whose calls are not remembered.
func (page *subjectPage) blockFindings() (found []finding) {
	if page.Changes.Data == nil {
		return nil
	}
	for _, block := range *page.Changes.Data {
		asked, _ := check.ParseNetwork(page.Name) // Only an address has blocks on networks.
		blocked, _ := check.ParseNetwork(block.IP)
		switch {
		case block.Kind != overrides.Block:
		case block.IP != "" && blocked.Bits() > asked.Bits():
			found = append(found, finding{warn, "Partly blocked", "Some of its addresses are blocked."})
		case block.Anonymous:
			found = append(found, finding{warn, "Partly blocked", "Its anonymous traffic is blocked."})
		default:
			return []finding{{bad, "Blocked", "An operator has blocked it."}}
		}
	}
	return first(found, 1)
}

func (page *subjectPage) webhookFindings() []finding {
	switch hooks := page.Webhooks; {
	case hooks == nil:
		return nil
	case hooks.Current() == nil && (hooks.Data != nil || hooks.Trouble != problems.NoRole):
		return []finding{{plain, "Webhooks", "It is not known how its webhooks stand."}}
	case hooks.Current() == nil:
		return nil
	case hooks.Data.Stuck:
		return []finding{{bad, "Webhooks", "No outbound role answers, so its webhooks are stuck."}}
	}
	for _, bucket := range page.Webhooks.Data.Buckets {
		waiting, drain := admin.Plural(bucket.Pending+bucket.Retrying, "webhook"), time.Duration(bucket.DrainMS)*time.Millisecond
		switch {
		case bucket.Pending+bucket.Retrying == 0:
		case bucket.Paused:
			return []finding{{warn, "Webhooks", "Queue " + bucket.Queue + " is paused, with " + waiting + "."}}
		case bucket.Parked.Webhooks > 0:
			return []finding{{warn, "Webhooks", bucket.Parked.Describe()}}
		case drain >= longBacklog:
			return []finding{{warn, "Webhooks", fmt.Sprintf("Queue %s needs %s for its %s.", bucket.Queue, policy.FormatDuration(drain.Round(time.Second)), waiting)}}
		}
	}
	return nil
}
