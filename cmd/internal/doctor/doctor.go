// Package doctor looks at NATS and Redis for settings that would break one of Weir's guarantees.
// It only reads. What it may not read, it reports as not checked.
package doctor

import (
	"fmt"
	"time"
)

// Level says how much a finding matters.
type Level string

// A failure breaks a guarantee, or stops a role. A warning does so only when something else goes wrong too.
const (
	OK         Level = "ok"
	NotChecked Level = "not checked"
	Warning    Level = "warning"
	Failure    Level = "failure"
)

// Finding is the result of one check.
type Finding struct {
	Level Level  `json:"level"`
	Check string `json:"check"`
	// Found says what was seen and, if it is wrong, what it would break.
	Found string `json:"found"`
	// Mend says which setting puts it right, or lets it be checked.
	Mend string `json:"mend,omitempty"`
}

// Topic is the name of a check. Its methods make that check's findings.
type Topic string

// OK reports that nothing is wrong.
func (t Topic) OK(format string, args ...any) Finding { return t.finding(OK, format, args) }

// NotChecked reports what could not be seen.
func (t Topic) NotChecked(format string, args ...any) Finding {
	return t.finding(NotChecked, format, args)
}

// Warning reports a [Warning].
func (t Topic) Warning(format string, args ...any) Finding { return t.finding(Warning, format, args) }

// Failure reports a [Failure].
func (t Topic) Failure(format string, args ...any) Finding { return t.finding(Failure, format, args) }

func (t Topic) finding(level Level, format string, args []any) Finding {
	return Finding{Level: level, Check: string(t), Found: fmt.Sprintf(format, args...)}
}

// MendBy returns the finding with its advice.
func (f Finding) MendBy(format string, args ...any) Finding {
	f.Mend = fmt.Sprintf(format, args...)
	return f
}

const (
	// callTimeout bounds one question to a server.
	callTimeout = 5 * time.Second
	// maxClockSkew is the difference between two clocks that draws a warning.
	maxClockSkew = time.Second
)

// compareClock judges the time that a server told between asked and answered. Only a time outside
// that span counts as a difference, so a slow answer is not taken for a wrong clock.
func compareClock(topic Topic, told, asked, answered time.Time, effect string) Finding {
	skew := max(told.Sub(answered), asked.Sub(told))
	if skew <= maxClockSkew {
		return topic.OK("within %v of this machine's", maxClockSkew)
	}
	return topic.Warning("differs from this machine's by %v, so %s", skew.Round(100*time.Millisecond), effect).MendBy("run NTP on both machines")
}
