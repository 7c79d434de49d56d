package simulate

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/cooldown"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// maxCounters bounds the counters that are live at one moment of the traffic, at about 1 GB.
const maxCounters = 2_500_000

// trial is one policy's part of a simulation.
type trial struct {
	policy      *policy.Policy
	engine      *engine.Engine
	store       *memstore.Store
	tiers       *recordedTiers
	credentials credentials
	cooldowns   *cooldown.Table
	// sweptAt is when the cooldowns that had ended were last removed.
	sweptAt time.Time

	allowed, refused, invalid int64
	firstError                error
	rules                     map[*policy.Rule]*ruleTally
}

// ruleTally is what one rule has done so far.
type ruleTally struct {
	checks, refusedEarlier, uncounted int64
	waited, longestWaitMS             int64
	lacking                           string
	refusals                          refusals
	use                               use
}

// verdict is the decision on a call. It is empty for a settlement and for an invalid check.
type verdict struct {
	allowed       bool
	refusedCaller string
}

// recordedTiers has no live changes but one: the tier of the tenant whose call is being decided.
type recordedTiers struct {
	overrides.Set
	tier string
}

// Tier ignores a tier that the policy lacks, as a running Weir does.
func (r *recordedTiers) Tier(p *policy.Policy, tenant string, now time.Time) string {
	if _, known := p.Tiers[r.tier]; known {
		return r.tier
	}
	return r.Set.Tier(p, tenant, now)
}

func newTrial(p *policy.Policy, clock func() time.Time) *trial {
	t := &trial{
		policy: p, store: memstore.New(maxCounters), tiers: new(recordedTiers), credentials: credentialsOf(p),
		cooldowns: cooldown.NewTable(""), rules: map[*policy.Rule]*ruleTally{},
	}
	t.engine = &engine.Engine{
		Policy: func() *policy.Policy { return p }, Overrides: t.tiers, Store: t.store, Local: t.store, Now: clock, StoreTime: clock,
		Cooldowns: t.cooldowns,
	}
	for _, rule := range p.Rules {
		t.rules[rule] = new(ruleTally)
	}
	return t
}

// decide takes the checks that the call makes under this trial's policy.
func (t *trial) decide(ctx context.Context, call *Asked, checks []*check.Request) verdict {
	t.tiers.tier = call.TenantTier
	if call.Settlement != nil {
		t.settle(ctx, *call.Settlement)
		return verdict{}
	}
	for _, request := range checks {
		task, err := t.engine.Plan(store.Check, t.credentials.restore(request))
		if err != nil {
			t.invalid++
			t.firstError = cmp.Or(t.firstError, err)
			return verdict{}
		}
		task.NameTurn(call.Turn)
		t.run(ctx, task)
		t.countTowardsCooldowns(task)
		refusedCaller := t.tally(task)
		task.Recycle()
		if refusedCaller != "" {
			t.refused++
			return verdict{refusedCaller: refusedCaller}
		}
	}
	t.allowed++
	return verdict{allowed: true}
}

func (t *trial) run(ctx context.Context, task *engine.Task) {
	if task.NeedsStore() {
		t.engine.Run(ctx, []*engine.Task{task})
	}
}

func (t *trial) countTowardsCooldowns(task *engine.Task) {
	if !t.policy.HasCooldowns() {
		return
	}
	now := t.engine.Now()
	t.cooldowns.Count(task, 0, now)
	if now.Sub(t.sweptAt) >= time.Minute {
		t.cooldowns.Sweep(now)
		t.sweptAt = now
	}
}

// tally adds a decided check to its rules' figures. If it was refused, it returns the caller.
func (t *trial) tally(task *engine.Task) (refusedCaller string) {
	decision, request := task.Decision(0), task.Call.Request
	for _, skip := range task.Skipped {
		rule := t.rules[skip.Rule]
		rule.uncounted, rule.lacking = rule.uncounted+1, skip.Lacking
	}
	for _, rule := range task.Unmet {
		t.rules[rule].checks++
	}
	for i := range task.Gates {
		t.rules[task.Gates[i].Rule].checks++
		if !decision.Duplicate {
			t.addUse(task, i, task.DecidedAt(), task.Gates[i].Amount)
		}
	}
	for _, name := range decision.Shadow {
		rule := t.policy.Rule(name)
		t.rules[rule].refusals.add(callerOf(rule, request))
	}
	if decision.Allowed {
		t.tallyWait(task, decision.DelayMS)
		return ""
	}
	rule := t.policy.Rule(decision.Rule)
	if rule == nil { // The store is full of counters that are refusing.
		return callerOf(new(policy.Rule), request)
	}
	if decision.Reason == subjects.NotInPlan || decision.Reason == subjects.Forbidden {
		t.tallyDroppedGates(task, rule)
	}
	refusedCaller = callerOf(rule, request)
	t.rules[rule].refusals.add(refusedCaller)
	return refusedCaller
}

// tallyWait puts a call's delay down to the rule that alone would have delayed it the longest.
func (t *trial) tallyWait(task *engine.Task, delayMS int64) {
	if delayMS == 0 {
		return
	}
	var slowest *ruleTally
	longestMS := int64(-1)
	for i, usage := range task.Usage() {
		rule, ownMS := task.Gates[i].Rule, usage.DelayMS
		if rule.Wait > 0 {
			ownMS = usage.TurnInMS
		}
		if ownMS > longestMS && !rule.Shadow {
			slowest, longestMS = t.rules[rule], ownMS
		}
	}
	slowest.waited, slowest.longestWaitMS = slowest.waited+1, max(slowest.longestWaitMS, delayMS)
}

// tallyDroppedGates is for a check that was refused before any counter was read. The engine drops the
// gates of such a check, so they are found again here.
func (t *trial) tallyDroppedGates(task *engine.Task, refusing *policy.Rule) {
	resolution, _ := t.policy.Resolve(task.Call.Request, false, t.tiers, t.engine.Now()) // It has just been resolved without an error.
	for _, gate := range resolution.Gates {
		if gate.Rule == refusing {
			t.rules[gate.Rule].checks++
		} else {
			t.rules[gate.Rule].refusedEarlier++
		}
	}
}

// settle ignores a settlement whose check this policy refused, or which came before the traffic began.
func (t *trial) settle(ctx context.Context, settlement check.Settlement) {
	settlement.Reserved = t.credentials.restore(settlement.Reserved)
	task, err := t.engine.PlanSettle(store.Settle, settlement)
	if err != nil {
		return
	}
	t.run(ctx, task)
	for _, correction := range task.Corrections() {
		gate := slices.IndexFunc(task.Gates, func(gate policy.Gate) bool { return gate.Rule == correction.Gate.Rule })
		at := task.DecidedAt()
		if correction.Real < correction.Reserved && correction.ChargedAt.Before(at) {
			at = correction.ChargedAt // A refund goes to the window that was charged, and an excess to the present one.
		}
		t.addUse(task, gate, at, correction.Real-correction.Reserved)
	}
}

// addUse leaves out a tenant whose own limit has another window, since its amounts are not comparable.
func (t *trial) addUse(task *engine.Task, i int, at time.Time, amount int64) {
	gate := &task.Gates[i]
	window := gate.Rule.Limit.Window
	if window > 0 && cmp.Or(gate.Limit.Window, window) == window {
		t.rules[gate.Rule].use.add(gate.Counter, amount, task.WindowEnd(i, at), task.DecidedAt())
	}
}

func (t *trial) totals() Totals {
	totals := Totals{Allowed: t.allowed, Refused: t.refused, Invalid: t.invalid, Rules: []Rule{}}
	for _, rule := range t.policy.Rules {
		tally := t.rules[rule]
		totals.Rules = append(totals.Rules, Rule{
			Rule: rule.Name, Shadow: rule.Shadow, Checks: tally.checks, Refusals: tally.refusals.report(),
			RefusedEarlier: tally.refusedEarlier, Uncounted: tally.uncounted, Lacking: tally.lacking, Use: tally.use.report(),
			Waited: tally.waited, LongestWaitMS: tally.longestWaitMS,
		})
	}
	slices.SortStableFunc(totals.Rules, func(a, b Rule) int { return cmp.Compare(b.Refused, a.Refused) })
	return totals
}

// warnings says where the trial's figures may be wrong. The name is what to call its policy.
func (t *trial) warnings(name string) (warnings []string) {
	if t.invalid > 0 {
		warnings = append(warnings, fmt.Sprintf("%s rejects %d of the checks as invalid; the first: %v", name, t.invalid, t.firstError))
	}
	if evictions := t.store.Stats().Evictions; evictions > 0 {
		warnings = append(warnings, fmt.Sprintf("%s needs more than %d counters at once; %d were forgotten early", name, maxCounters, evictions))
	}
	if t.credentials.missedPatterns {
		warnings = append(warnings, fmt.Sprintf("%s matches tokens or keys by a pattern, such as %q, which their fingerprints cannot fit",
			name, t.credentials.pattern))
	}
	return warnings
}
