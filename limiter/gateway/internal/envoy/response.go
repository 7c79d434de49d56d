package envoy

import (
	"context"
	"math"
	"strconv"
	"strings"
	"time"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

const day = 24 * time.Hour

// units are Envoy's units of time, longest first. Its months and years have a fixed length.
var units = []struct {
	unit   rls.RateLimitResponse_RateLimit_Unit
	length time.Duration
}{
	{rls.RateLimitResponse_RateLimit_YEAR, 365 * day},
	{rls.RateLimitResponse_RateLimit_MONTH, 30 * day},
	{rls.RateLimitResponse_RateLimit_WEEK, 7 * day},
	{rls.RateLimitResponse_RateLimit_DAY, day},
	{rls.RateLimitResponse_RateLimit_HOUR, time.Hour},
	{rls.RateLimitResponse_RateLimit_MINUTE, time.Minute},
	{rls.RateLimitResponse_RateLimit_SECOND, time.Second},
}

// waitForDelay holds an allowed request back for as long as a bucket says, since the protocol has no
// way to ask that of Envoy. It refuses one whose turn is past the due time. It returns the error of ctx
// if that has ended.
func waitForDelay(ctx context.Context, due time.Time, weir *client.Client, checks []subjects.Check, decisions []subjects.Decision) (err error) {
	last := 0
	for i := range decisions {
		if !decisions[i].Allowed {
			return ctx.Err()
		}
		if decisions[i].DelayMS > decisions[last].DelayMS {
			last = i
		}
	}
	admitted := decisions[last]
	if delay := time.Duration(admitted.DelayMS) * time.Millisecond; delay > 0 && !due.IsZero() && delay > time.Until(due) {
		decisions[last].Allowed, decisions[last].RetryAfterMS = false, admitted.DelayMS
	} else {
		decisions[last], err = weir.Hold(ctx, checks[last], admitted)
	}
	for i := range decisions {
		if (err != nil && i != last) || !decisions[last].Allowed {
			go weir.GiveUp(ctx, checks[i], decisions[i])
		}
	}
	return ctx.Err()
}

func respond(decisions []subjects.Decision, p *policy.Policy, now time.Time) (*rls.RateLimitResponse, admin.Outcome) {
	response := &rls.RateLimitResponse{OverallCode: rls.RateLimitResponse_OK}
	overall := subjects.Decision{Allowed: true}
	for i := range decisions {
		decision := &decisions[i]
		response.Statuses = append(response.Statuses, statusOf(decision, p, now))
		overall.Allowed, overall.Degraded = overall.Allowed && decision.Allowed, overall.Degraded || decision.Degraded
		overall.RetryAfterMS = max(overall.RetryAfterMS, decision.RetryAfterMS)
	}
	if !overall.Allowed {
		response.OverallCode = rls.RateLimitResponse_OVER_LIMIT
	}
	if overall.RetryAfterMS > 0 {
		response.ResponseHeadersToAdd = []*core.HeaderValue{{Key: "retry-after", Value: strconv.FormatInt((overall.RetryAfterMS+999)/1000, 10)}}
	}
	return response, admin.OutcomeOf(&overall)
}

func statusOf(decision *subjects.Decision, p *policy.Policy, now time.Time) *rls.RateLimitResponse_DescriptorStatus {
	status := &rls.RateLimitResponse_DescriptorStatus{Code: rls.RateLimitResponse_OK}
	if !decision.Allowed {
		status.Code = rls.RateLimitResponse_OVER_LIMIT
	}
	if decision.Reset == 0 { // No rule counted it.
		return status
	}
	status.LimitRemaining = clamp(decision.Remaining)
	status.CurrentLimit = &rls.RateLimitResponse_RateLimit{Name: decision.Rule, RequestsPerUnit: clamp(decision.Limit)}
	window := windowOf(decision, p)
	for _, u := range units {
		if window > 0 && window%u.length == 0 {
			status.CurrentLimit.Unit = u.unit
			if window > u.length {
				status.CurrentLimit.UnitMultiplier = wrapperspb.UInt32(clamp(int64(window / u.length)))
			}
			break
		}
	}
	// Envoy shows only the whole seconds of this, so it is rounded up.
	seconds := (decision.RetryAfterMS + 999) / 1000
	if seconds == 0 {
		seconds = max(0, decision.Reset-now.Unix())
	}
	status.DurationUntilReset = &durationpb.Duration{Seconds: seconds}
	return status
}

// windowOf is the window of the decision's limit, or zero if that is not known.
func windowOf(decision *subjects.Decision, p *policy.Policy) time.Duration {
	if _, rest, given := strings.Cut(decision.Headers["RateLimit-Policy"], ";w="); given {
		digits, _, _ := strings.Cut(rest, ";")
		if seconds, err := strconv.Atoi(digits); err == nil {
			return time.Duration(seconds) * time.Second
		}
	}
	if rule := p.Rule(decision.Rule); rule != nil {
		return rule.Limit.Window
	}
	return 0
}

func clamp(n int64) uint32 { return uint32(min(max(n, 0), math.MaxUint32)) }
