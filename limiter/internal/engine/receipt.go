package engine

// Receipt returns the name under which the store remembers the task's check, and for how many
// milliseconds. A settlement has the same name as its check. It is empty if the check has no id.
func (t *Task) Receipt() (name string, keepMS int64) { return t.op.ID, t.op.KeepMS }
