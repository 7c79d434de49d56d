package engine

import "time"

// DecidedAt is when the task was decided, to the millisecond and by the clock of the store that did so.
func (t *Task) DecidedAt() time.Time { return time.UnixMilli(t.result.Now) }

// WindowEnd returns the end of the gate's window that holds a moment. An algorithm without fixed
// windows is given windows of its length that follow the clock.
func (t *Task) WindowEnd(gate int, at time.Time) time.Time {
	_, end := t.op.Gates[gate].WindowAt(at.UnixMilli())
	return time.UnixMilli(end)
}
