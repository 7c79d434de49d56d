package engine

import (
	"maps"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// This file holds what is particular to the checks of a call that asks more than once, as a model's call does that is
// paid for in stages.

const (
	// openSuffix ends the key of a second counter, which holds what openings have reserved and not yet settled.
	openSuffix = ":open"
	// openFor is how long an opening counts as open. After that its caller is taken for dead, and its amount for spent.
	openFor = 10 * time.Minute
	// lastingWindow is the shortest window that is taken not to make room while one reply is written.
	lastingWindow = time.Hour
)

// paces says that a rule makes calls wait their turn, and so is no budget.
func paces(rule *policy.Rule) bool { return rule.Wait > 0 || rule.Algorithm == policy.LeakyBucket }

// tracksOpen says that a gate is a budget, which a settlement can give room back to.
func tracksOpen(gate *policy.Gate) bool {
	return gate.Rule.Unit != "" && enforced(gate.Rule) && !gate.Limit.Unlimited && !paces(gate.Rule)
}

// applyStage adjusts the gates of a check or a settlement that has a stage.
func (t *Task) applyStage() {
	stage := t.Call.Stage
	if stage == "" || t.Kind.OnLeases() {
		return
	}
	kept := 0
	for i, gate := range t.Gates {
		stored := t.op.Gates[i]
		if stage == subjects.Step && gate.Rule.Unit == "" {
			continue
		}
		if stage == subjects.NewTurn && (gate.Rule.Wait == 0 || gate.Rule.Meter) {
			continue // The call has been charged, and must not be billed twice.
		}
		if stage == subjects.Step && paces(gate.Rule) {
			stored.Capacity = store.UnlimitedCapacity // The call has had its turn, so later ones wait for this.
		}
		if gate.Rule.Unit != "" && t.Kind != store.Peek {
			stored.BlockMS = 0 // The caller only tries how much fits.
		}
		t.Gates[kept], t.op.Gates[kept] = gate, stored
		kept++
	}
	t.Gates, t.op.Gates = t.Gates[:kept], t.op.Gates[:kept]
	if stage != subjects.Opening {
		return
	}
	for i := range t.Gates {
		if !tracksOpen(&t.Gates[i]) {
			continue
		}
		open := store.Gate{Key: t.op.Gates[i].Key + openSuffix, Tenant: t.op.Gates[i].Tenant, Quota: store.Quota{
			Algorithm: store.SlidingLog, Shadow: true, WindowMS: openFor.Milliseconds(), Limit: policy.MaxLimit, Capacity: store.UnlimitedCapacity,
		}}
		if !t.isSettlement() {
			open.Amount = t.op.Gates[i].Amount
		}
		t.op.Gates = append(t.op.Gates, open)
	}
}

// setOpenAside takes the counters of open reservations out of a task that has run, so that what remains
// has one gate for each rule.
func (t *Task) setOpenAside() {
	rules := len(t.Gates)
	if t.Call.Stage != subjects.Opening || len(t.op.Gates) <= rules {
		return
	}
	t.op.Gates = t.op.Gates[:rules]
	if len(t.result.Usage) > rules {
		t.open, t.result.Usage = t.result.Usage[rules:], t.result.Usage[:rules]
	}
}

// IsTrial says that the task's refusal is not the last word on a call, and so is no hit. That is so of any
// step, and of an opening that might fit if it were smaller or came later.
func (t *Task) IsTrial() bool {
	if t.Call.Stage == "" || (t.refusal == "" && t.result.OK) {
		return false
	}
	return t.Call.Stage == subjects.Step || t.lacksOnlyRoom()
}

func (t *Task) lacksOnlyRoom() bool {
	if t.refusal != "" {
		return false
	}
	for i := range t.Gates {
		rule, gate, usage := t.Gates[i].Rule, &t.op.Gates[i], &t.result.Usage[i]
		if !usage.Allowed && !gate.Shadow && (rule.Unit == "" || usage.Blocked || (paces(rule) && !gate.NeverFits())) {
			return false
		}
	}
	return true
}

// room says how much output would have fitted beside the rest of the check. It is nil if something other
// than room refused the check, or if no rule limits its output.
func (t *Task) room() *subjects.Room {
	if t.Call.Stage == "" || t.Kind.OnLeases() || !t.lacksOnlyRoom() {
		return nil
	}
	const sample = 1_000_000 // Prices are for so many tokens, so their cost needs no rounding.
	without, with := withOutput(t.Call, 0), withOutput(t.Call, sample)
	room, open := subjects.Room{Now: check.MaxAmount, Later: check.MaxAmount, Lasting: check.MaxAmount}, t.open
	for i := range t.Gates {
		gate, capacity, usage := &t.Gates[i], t.op.Gates[i].Capacity, &t.result.Usage[i]
		if gate.Rule.Unit == "" || t.op.Gates[i].Shadow {
			continue
		}
		base, _ := gate.Rule.Amount(without)
		full, _ := gate.Rule.Amount(with)
		fits := func(used int64) int64 {
			switch free := capacity - used; {
			case free < max(base, 1):
				return -1
			case full == base:
				return check.MaxAmount
			default:
				return int64(min(float64(free-base)*sample/float64(full-base), check.MaxAmount))
			}
		}
		used, settled := int64(0), int64(0)
		if tracksOpen(gate) {
			used = usage.Used - usage.Charge.Amount
			if settled = used; len(open) > 0 {
				settled, open = max(0, used-open[0].Used+open[0].Charge.Amount), open[1:]
			}
		}
		room.Now, room.Later = min(room.Now, fits(used)), min(room.Later, fits(settled))
		if tracksOpen(gate) && gate.Limit.Window >= lastingWindow {
			room.Lasting = min(room.Lasting, fits(settled))
		}
	}
	if room.Now == check.MaxAmount {
		return nil
	}
	return &room
}

// withOutput returns a copy of a call that has so many output tokens.
func withOutput(call policy.Call, tokens int64) policy.Call {
	request := *call.Request
	request.Units = map[string]int64{}
	maps.Copy(request.Units, call.Units)
	request.Units[subjects.OutputTokens] = tokens
	call.Request = &request
	return call
}
