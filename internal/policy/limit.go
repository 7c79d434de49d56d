package policy

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// MaxLimit is the largest limit, after any multiplier.
const MaxLimit = 1_000_000_000_000

const (
	day   = 24 * time.Hour
	week  = 7 * day
	month = 30 * day
	// maxSpan is the longest window, block or other duration.
	maxSpan = 366 * day
)

// Limit is an amount per window, such as 100 a minute. A concurrency limit has no window.
type Limit struct {
	Count int64
	// Window is the nominal length: a day is 24 hours and a month is 30 days.
	Window time.Duration
	// Calendar says whether the window was given in days or months, which fixed windows follow.
	Calendar Calendar
}

// Calendar is the calendar unit of a window.
type Calendar uint8

// The calendar units. Weeks are Days.
const (
	NoCalendar Calendar = iota
	Days
	Months
)

type timeUnit struct {
	length   time.Duration
	calendar Calendar
	// names holds the word for one, the suffix for several, then other spellings.
	names []string
}

var timeUnits = []timeUnit{
	{month, Months, []string{"month", "mo", "months", "mon"}},
	{week, Days, []string{"week", "w", "weeks", "wk"}},
	{day, Days, []string{"day", "d", "days"}},
	{time.Hour, NoCalendar, []string{"hour", "h", "hours", "hr", "hrs"}},
	{time.Minute, NoCalendar, []string{"minute", "m", "minutes", "min", "mins"}},
	{time.Second, NoCalendar, []string{"second", "s", "seconds", "sec", "secs"}},
	{time.Millisecond, NoCalendar, []string{"millisecond", "ms", "milliseconds"}},
}

// String writes the limit so that [ParseLimit] reads it back.
func (l Limit) String() string {
	for _, unit := range timeUnits {
		switch {
		case l.Window == 0 || unit.calendar != l.Calendar || l.Window%unit.length != 0:
		case l.Window == unit.length:
			return fmt.Sprintf("%d/%s", l.Count, unit.names[0])
		default:
			return fmt.Sprintf("%d/%d%s", l.Count, l.Window/unit.length, unit.names[1])
		}
	}
	return strconv.FormatInt(l.Count, 10)
}

var (
	limitSeparator = regexp.MustCompile(`/|per\b|\b(?:an?|every)\b`)
	requestsWord   = regexp.MustCompile(`(?:r|reqs?|requests?|calls?) ?$`)
	groupedDigits  = regexp.MustCompile(`^[1-9]\d{0,2}(?:[ ,_'’]\d{3})+$`)
	scaledDigits   = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,6})?) ?([km]?)$`)
	pointAsGroup   = regexp.MustCompile(`^[1-9]\d{0,2}(?:\.\d{3})+$`)
	spanPart       = regexp.MustCompile(`^(\d{1,12}(?:\.\d{1,3})?)? ?([a-z]+) ?`)
)

// tidy folds letter case and every kind of space.
func tidy(text string) string {
	return strings.ToLower(strings.Join(strings.Fields(text), " "))
}

// ParseLimit reads a limit as people type it: "100/min", "100 per Minute", "10k/h", "1 000/minute",
// "5/15m", "10 requests a second", or a bare number.
func ParseLimit(text string) (Limit, error) {
	parts := limitSeparator.Split(tidy(text), 2)
	count, err := parseCount(requestsWord.ReplaceAllString(parts[0], ""))
	if err != nil || len(parts) == 1 {
		return Limit{Count: count}, err
	}
	window, calendar, err := parseSpan(strings.TrimSpace(parts[1]))
	if err == nil && window == 0 {
		err = errors.New("the window must be longer than zero")
	}
	return Limit{count, window, calendar}, err
}

// parseCount reads a whole number, with thousands grouped or as "10k" or "1.5M".
func parseCount(text string) (int64, error) {
	text = tidy(text)
	if pointAsGroup.MatchString(text) {
		return 0, fmt.Errorf("%q is ambiguous; write a whole number without a point", text)
	}
	if groupedDigits.MatchString(text) {
		text = strings.NewReplacer(" ", "", ",", "", "_", "", "'", "", "’", "").Replace(text)
	}
	match := scaledDigits.FindStringSubmatch(text)
	if match == nil {
		return 0, fmt.Errorf("%q is not a whole number such as 100, 1 000 or 10k", text)
	}
	count := times(match[1], map[string]int64{"": 1, "k": 1e3, "m": 1e6}[match[2]])
	switch {
	case !count.IsInt():
		return 0, fmt.Errorf("%q is not a whole number", text)
	case count.Cmp(big.NewRat(MaxLimit, 1)) > 0:
		return 0, fmt.Errorf("%q is more than 10^12", text)
	}
	return count.Num().Int64(), nil
}

// ParseDuration reads a length of time as people type it: "30s", "2 Hours", "1h30m", "7d".
func ParseDuration(text string) (time.Duration, error) {
	if tidy(text) == "0" {
		return 0, nil
	}
	length, _, err := parseSpan(tidy(text))
	return length, err
}

func parseSpan(text string) (time.Duration, Calendar, error) {
	total, calendar := new(big.Rat), NoCalendar
	for rest := text; ; {
		match := spanPart.FindStringSubmatch(rest)
		first := rest == text
		if match == nil || (match[1] == "" && !first) {
			return 0, 0, fmt.Errorf("%q is not a length of time such as 30s, 15m, 2h or 1 day", text)
		}
		unit, ok := unitNamed(match[2])
		if !ok {
			return 0, 0, fmt.Errorf("%q is not a unit of time; use second, minute, hour, day, week or month", match[2])
		}
		number := match[1]
		if number == "" {
			number = "1"
		}
		total.Add(total, times(number, unit.length.Milliseconds()))
		if rest = rest[len(match[0]):]; rest == "" {
			if first && times(number, 1).IsInt() {
				calendar = unit.calendar
			}
			break
		}
	}
	if !total.IsInt() || total.Cmp(big.NewRat(maxSpan.Milliseconds(), 1)) > 0 {
		return 0, 0, fmt.Errorf("%q must be whole milliseconds, and at most 366 days", text)
	}
	return time.Duration(total.Num().Int64()) * time.Millisecond, calendar, nil
}

func unitNamed(name string) (timeUnit, bool) {
	for _, unit := range timeUnits {
		for _, known := range unit.names {
			if name == known {
				return unit, true
			}
		}
	}
	return timeUnit{}, false
}

// times multiplies a decimal number, already matched by a pattern, without rounding.
func times(decimal string, factor int64) *big.Rat {
	number, _ := new(big.Rat).SetString(decimal)
	return number.Mul(number, big.NewRat(factor, 1))
}

// FormatDuration writes a length of time without zero parts: "2h", "1m30s", "7d".
func FormatDuration(length time.Duration) string {
	var text strings.Builder
	for _, unit := range timeUnits {
		if unit.length <= day && length >= unit.length {
			fmt.Fprintf(&text, "%d%s", length/unit.length, unit.names[1])
			length %= unit.length
		}
	}
	if text.Len() == 0 {
		return "0s"
	}
	return text.String()
}
