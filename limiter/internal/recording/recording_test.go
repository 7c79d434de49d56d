package recording

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/pipeline"
)

func newRecordings(t *testing.T) *Recordings {
	p, err := policy.Parse([]byte("extends: simple"))
	testenv.Must(t, err)
	return New(&engine.Engine{Policy: func() *policy.Policy { return p }, Overrides: new(overrides.Set), Now: new(testenv.Clock).Now})
}

func outcomeOf(t *testing.T, r *Recordings, kind pipeline.Kind, text string) *pipeline.Outcome {
	task, err := pipeline.PlanTask(r.engine, kind, []byte(text))
	testenv.Must(t, err)
	return &pipeline.Outcome{Text: []byte(text), Task: task}
}

func fetch(r *Recordings, recorder string, stop bool) (lines []string, parts []admin.Recorded) {
	r.Fetch(recorder, stop, 300, func(part admin.Recorded) {
		parts = append(parts, part)
		for _, line := range part.Lines {
			lines = append(lines, string(line))
		}
	})
	return lines, parts
}

func TestLinesKeepWhatDecidesAndHideTokensAndKeys(t *testing.T) {
	r := newRecordings(t)
	const secrets = `{"resource":"r","\u0074oken":"secret","api_key":12345,"id":"1","units":{"tokens":9}}`
	hidden := fmt.Sprintf(`{"resource":"r","token":%q,"api_key":%q,"units":{"tokens":9},"id":"1"}`, check.Fingerprint("secret"), check.Fingerprint("12345"))
	for _, c := range []struct {
		kind       pipeline.Kind
		text, want string
	}{
		{pipeline.Check, secrets, `"check":` + hidden},
		{pipeline.Check, "{\n\"resource\":\"r\",\"cost\":0,\"ip\":\"[2001:db8::7]:80\",\"headers\":true}", `"check":{"resource":"r","ip":"2001:db8::7","cost":0}`},
		{pipeline.Settle, `{"check":` + secrets + `,"units":{"tokens":4}}`, `"settle":{"check":` + hidden + `,"cost":1,"units":{"tokens":4}}`},
		{pipeline.Void, secrets, `"settle":{"check":` + hidden + `,"cost":0,"units":{"tokens":0}}`},
	} {
		fetch(r, "a", false)
		r.Observe(outcomeOf(t, r, pipeline.Peek, secrets))
		r.Observe(&pipeline.Outcome{Text: []byte("not a check")})
		r.Observe(outcomeOf(t, r, c.kind, c.text))
		if lines, _ := fetch(r, "a", true); strings.Join(lines, "\n") != `{"time":"2027-01-04T00:00:00Z",`+c.want+"}" {
			t.Errorf("%s was recorded as %s", c.text, lines)
		}
	}
}

func TestARecorderThatFallsBehindLosesCallsAndOthersDoNot(t *testing.T) {
	r := newRecordings(t)
	outcome := outcomeOf(t, r, pipeline.Check, `{"resource":"r"}`)
	r.maxWaitingBytes = 10 * (len(outcome.Text) + bytesPerCall)
	fetch(r, "slow", false)
	fetch(r, "quick", false)
	quick := 0
	for range 25 {
		r.Observe(outcome)
		lines, _ := fetch(r, "quick", false)
		quick += len(lines)
	}
	lines, parts := fetch(r, "slow", true)
	if last := parts[len(parts)-1]; quick != 25 || len(lines) != 10 || len(parts) != 2 || last.Seen != 25 || !last.Stopped || parts[0].Stopped {
		t.Errorf("the quick one got %d lines, and the slow one %d of %d in %d parts", quick, len(lines), last.Seen, len(parts))
	}
}

func TestRecordersAreBoundedAndADeadOneIsForgotten(t *testing.T) {
	r := newRecordings(t)
	for i := range maxRecordings + 1 {
		if _, parts := fetch(r, fmt.Sprint(i), false); (parts[0].Refusal != "") != (i == maxRecordings) {
			t.Errorf("recorder %d got %+v", i, parts)
		}
	}
	r.lifetime = time.Millisecond
	for i := range maxRecordings {
		fetch(r, fmt.Sprint(i), false)
	}
	testenv.Eventually(t, "every recording to end", func() bool { return !r.active.Load() })

	outcome := outcomeOf(t, r, pipeline.Check, `{"resource":"r"}`)
	r.mu.Lock() // A check that took the lock would never return.
	defer r.mu.Unlock()
	if allocations := testing.AllocsPerRun(10, func() { r.Observe(outcome) }); allocations > 0 {
		t.Errorf("a check allocates %v times while nobody records", allocations)
	}
}
