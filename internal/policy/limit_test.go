package policy

import (
	"strings"
	"testing"
)

var limitSpellings = map[string][]string{
	"100/minute":  {"100/minute", "100/min", "100/m", "100 per Minute", " 100 / MIN ", "100 a minute", "100/60s", "100/1m", "100per minute", "100 requests a minute", "100r/m"},
	"1000/minute": {"1 000/minute", "1,000/min", "1_000/min", "1\u202f000/min", "1k/min", "1 K per minute"},
	"10000/hour":  {"10k/h", "10K an hour", "10000/hr"},
	"1500000/day": {"1.5M/day", "1,500,000 per day"},
	"5/15m":       {"5/15m", "5 per 15 minutes", "5 every 15 min"},
	"5/90m":       {"5/1h30m", "5/1.5h", "5 / 1 hour 30 minutes"},
	"1/day":       {"1 per day", "1/d"},
	"1/24h":       {"1/24h"},
	"3/week":      {"3/week", "3/7d"},
	"1000/month":  {"1000/month", "1k/Mo"},
	"2/500ms":     {"2/500ms"},
	"5000":        {"5000", "5 000", "5k"},
	"0/minute":    {"0/minute"},
}

func TestLimitsAsPeopleTypeThem(t *testing.T) {
	for want, spellings := range limitSpellings {
		for _, spelling := range spellings {
			if limit, err := ParseLimit(spelling); err != nil || limit.String() != want {
				t.Errorf("%q: got %v, %v, want %s", spelling, limit, err, want)
			}
		}
	}
}

func TestWrongLimitsNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"1.000/min": "ambiguous", "1,5/min": "not a whole number", "1.5/min": "not a whole number", "-1/min": "not a whole number",
		"1 00/min": "not a whole number", "/min": "not a whole number", "2000000M/s": "more than 10^12",
		"5/fortnight": "not a unit of time", "5/": "not a length of time", "5/60": "not a length of time",
		"5/0s": "longer than zero", "5/400d": "at most 366 days", "5/min/user": "not a length of time",
	} {
		if _, err := ParseLimit(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func FuzzParseLimit(f *testing.F) {
	for _, spellings := range limitSpellings {
		f.Add(spellings[len(spellings)-1])
	}
	f.Fuzz(func(t *testing.T, text string) {
		if limit, err := ParseLimit(text); err == nil {
			if again, err := ParseLimit(limit.String()); err != nil || again != limit || limit.Count < 0 || limit.Window < 0 {
				t.Errorf("%q is %+v, which reads back as %+v, %v", text, limit, again, err)
			}
		}
	})
}
