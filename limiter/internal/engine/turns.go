package engine

import (
	"crypto/rand"
	"strings"
	"time"

	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// turnPrefix begins the id that a check is given if it takes a turn and has none of its own.
	turnPrefix = "weir-turn-"
	// turnGrace is how long after the latest possible turn such an id is known.
	turnGrace = 10 * time.Second
	// maxPaceBytes is the most that a decision's pace takes as JSON, besides the name of its rule.
	maxPaceBytes = 80
	// turnFrameBytes is what a decision's turn takes besides its id, and maxEscapedBytes what one byte of that can.
	turnFrameBytes, maxEscapedBytes = len(`,"turn":""`), len(`\u0000`)
)

// prepareTurn makes sure that a check under a rule with a wait leaves a receipt that outlasts the wait, so that
// its caller can give the turn back. Callers thus need no id on the checks that meet no such rule.
func (t *Task) prepareTurn() {
	var longest time.Duration
	for i := range t.Gates {
		longest = max(longest, t.Gates[i].Rule.Wait)
	}
	if longest == 0 {
		return
	}
	switch id := t.Call.ID; {
	case id == "" && t.Kind == store.Check:
		t.turn = turnPrefix + rand.Text()
		t.op.ID, t.op.KeepMS = t.turn, (longest + turnGrace).Milliseconds()
	case t.isSettlement() && strings.HasPrefix(id, turnPrefix):
		t.op.ID, t.op.KeepMS = id, (longest + turnGrace).Milliseconds()
	case id != "":
		t.op.KeepMS += longest.Milliseconds()
		if t.Kind == store.Check {
			t.turn = id
		}
	}
}

// NameTurn replaces the id that the task made for its turn, if it made one, by that of a recording.
func (t *Task) NameTurn(id string) {
	if id != "" && t.turn != "" && t.Call.ID == "" {
		t.turn, t.op.ID = id, id
	}
}

// keepOneTurn leaves only the first member with a turn able to give it back, since an operation has one receipt.
func (g *Group) keepOneTurn() {
	taken := g.terms.Spent
	for _, t := range g.members {
		if taken {
			t.turn, t.op.ID = "", ""
		}
		taken = taken || t.turn != ""
	}
}

// addTurnAndPace tells an admitted check of its turn, and a check that asks of its pace.
func (t *Task) addTurnAndPace(d *subjects.Decision) {
	if t.turn == "" && !t.Call.Pace {
		return
	}
	slowest := -1
	for i := range t.op.Gates {
		if gate := &t.op.Gates[i]; d.Allowed && gate.GivesTurns() && !gate.Shadow {
			d.Turn = t.turn
			if slowest < 0 || gate.GapMicros() > t.op.Gates[slowest].GapMicros() {
				slowest = i
			}
		}
	}
	if slowest < 0 {
		slowest = t.DecidingGate()
	}
	if t.Call.Pace && slowest >= 0 && t.op.Gates[slowest].Limit > 0 {
		d.Pace = &subjects.Pace{Counter: t.op.Gates[slowest].Key, GapMicros: t.op.Gates[slowest].GapMicros()}
	}
}

func (t *Task) maxTurnAndPaceBytes(longestName int) (size int) {
	if t.turn != "" {
		size += turnFrameBytes + maxEscapedBytes*len(t.turn)
	}
	if t.Call.Pace {
		size += maxPaceBytes + longestName
	}
	return size
}
