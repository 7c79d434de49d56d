package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strings"
	"time"
)

// MaxLimit is the largest limit, after any multiplier.
const MaxLimit = 1_000_000_000_000

const (
	day   = 24 * time.Hour
	week  = 7 * day
	month = 30 * day
	year  = 365 * day
	// maxDuration is the longest window, block or other duration.
	maxDuration = 366 * day
)

// Limit is an amount per window, such as 100 a minute. A concurrency limit has no window.
type Limit struct {
	Count int64
	// Window takes a day as 24 hours, a month as 30 days and a year as 365.
	Window time.Duration
	// Calendar says whether the window was written in days, months or years. A fixed window of those
	// follows the real ones of the policy's time zone.
	Calendar Calendar
	// Unlimited counts and never refuses, and NotInPlan always refuses. Count is 0 for both.
	Unlimited, NotInPlan bool
	// Dollars says that Count is microusd, and is written as dollars.
	Dollars bool
}

// The words that can stand in place of a rule's limit.
const (
	unlimitedWord = "unlimited"
	notInPlanWord = "none"
)

// IsAmount says that the limit is a number, and neither "unlimited" nor "none".
func (l Limit) IsAmount() bool { return !l.Unlimited && !l.NotInPlan }

// Calendar is the calendar unit of a window.
type Calendar uint8

// The calendar units. A week counts as seven Days.
const (
	NoCalendar Calendar = iota
	Days
	Months
	Years
)

type timeUnit struct {
	length   time.Duration
	calendar Calendar
	// word and symbol are how Weir writes the unit, as in "5/minute" and "5/15m".
	word, symbol string
	// alternatives are further spellings that it reads.
	alternatives []string
}

var timeUnits = []timeUnit{
	{year, Years, "year", "y", []string{"years", "yr", "yrs", "annum"}},
	{month, Months, "month", "mo", []string{"months", "mon"}},
	{week, Days, "week", "w", []string{"weeks", "wk"}},
	{day, Days, "day", "d", []string{"days"}},
	{time.Hour, NoCalendar, "hour", "h", []string{"hours", "hr", "hrs"}},
	{time.Minute, NoCalendar, "minute", "m", []string{"minutes", "min", "mins"}},
	{time.Second, NoCalendar, "second", "s", []string{"seconds", "sec", "secs"}},
	{time.Millisecond, NoCalendar, "millisecond", "ms", []string{"milliseconds"}},
}

// String writes the limit so that [ParseRuleLimit] reads it back.
func (l Limit) String() string {
	if l.NotInPlan {
		return notInPlanWord
	}
	amount := l.amount()
	if l.Unlimited {
		amount = unlimitedWord
	}
	switch count, unit := l.windowInUnits(); count {
	case 0:
		return amount
	case 1:
		return fmt.Sprintf("%s/%s", amount, unit.word)
	default:
		return fmt.Sprintf("%s/%d%s", amount, count, unit.symbol)
	}
}

func (l Limit) amount() string { return Amount{l.Count, l.Dollars}.String() }

// windowInUnits returns the window as a whole number of the largest unit that divides it.
func (l Limit) windowInUnits() (int64, timeUnit) {
	for _, unit := range timeUnits {
		if unit.calendar == l.Calendar && l.Window%unit.length == 0 {
			return int64(l.Window / unit.length), unit
		}
	}
	return 0, timeUnit{}
}

var (
	limitSeparator = regexp.MustCompile(`/|per\b|\b(?:an?|every)\b`)
	requestsWord   = regexp.MustCompile(`(?:r|reqs?|requests?|calls?) ?$`)
	groupedDigits  = regexp.MustCompile(`^[1-9]\d{0,2}(?:[ ,_'’]\d{3})+$`)
	scaledDigits   = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,6})?) ?([km]?)$`)
	// "1.000" is a thousand in some countries and one in others.
	ambiguousPoint = regexp.MustCompile(`^[1-9]\d{0,2}(?:\.\d{3})+$`)
	lengthPart     = regexp.MustCompile(`^(\d{1,12}(?:\.\d{1,3})?)? ?([a-z]+) ?`)
)

// normaliseText returns the text in lower case, with each run of any kind of space as one plain space.
func normaliseText(text string) string {
	return strings.ToLower(strings.Join(strings.Fields(text), " "))
}

// ParseLimit reads a limit as people type it: "100/min", "100 per Minute", "10k/h", "1 000/minute",
// "5/15m", "10 requests a second", "$20/month", or a bare number.
func ParseLimit(text string) (Limit, error) {
	parts := limitSeparator.Split(normaliseText(text), 2)
	amount, err := ParseAmount(requestsWord.ReplaceAllString(parts[0], ""))
	if err != nil || len(parts) == 1 {
		return Limit{Count: amount.Count, Dollars: amount.Dollars}, err
	}
	window, calendar, err := parseLength(strings.TrimSpace(parts[1]))
	if err == nil && window == 0 {
		err = errors.New("the window must be longer than zero")
	}
	return Limit{Count: amount.Count, Dollars: amount.Dollars, Window: window, Calendar: calendar}, err
}

// ParseRuleLimit reads what [ParseLimit] does, and also "none", "unlimited" and "unlimited/day".
func ParseRuleLimit(text string) (Limit, error) {
	text = normaliseText(text)
	if text == notInPlanWord {
		return Limit{NotInPlan: true}, nil
	}
	if window, ok := strings.CutPrefix(text, unlimitedWord); ok && (window == "" || window[0] == '/' || window[0] == ' ') {
		limit, err := ParseLimit("0" + window)
		limit.Unlimited = true
		return limit, err
	}
	limit, err := ParseLimit(text)
	if err != nil && !strings.ContainsAny(text, "0123456789") {
		err = fmt.Errorf("%w, nor %q or %q", err, unlimitedWord, notInPlanWord)
	}
	return limit, err
}

// parseCount reads a whole number, with thousands grouped or as "10k" or "1.5M".
func parseCount(text string) (int64, error) {
	text = normaliseText(text)
	if ambiguousPoint.MatchString(text) {
		return 0, fmt.Errorf("%q is ambiguous; write a whole number without a point", text)
	}
	if groupedDigits.MatchString(text) {
		text = strings.NewReplacer(" ", "", ",", "", "_", "", "'", "", "’", "").Replace(text)
	}
	match := scaledDigits.FindStringSubmatch(text)
	if match == nil {
		return 0, fmt.Errorf("%q is not a whole number such as 100, 1 000 or 10k", text)
	}
	count := multiplyExactly(match[1], map[string]int64{"": 1, "k": 1e3, "m": 1e6}[match[2]])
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
	if normaliseText(text) == "0" {
		return 0, nil
	}
	length, _, err := parseLength(normaliseText(text))
	return length, err
}

// parseLength adds up parts such as "1h" and "30m". Only a whole number of a single unit, such as
// "2 days", follows the calendar.
func parseLength(text string) (time.Duration, Calendar, error) {
	total, calendar := new(big.Rat), NoCalendar
	for rest := text; ; {
		match := lengthPart.FindStringSubmatch(rest)
		first := rest == text
		if match == nil || (match[1] == "" && !first) {
			return 0, 0, fmt.Errorf("%q is not a length of time such as 30s, 15m, 2h or 1 day", text)
		}
		unit, ok := unitNamed(match[2])
		if !ok {
			return 0, 0, fmt.Errorf("%q is not a unit of time; use second, minute, hour, day, week, month or year", match[2])
		}
		number := cmp.Or(match[1], "1")
		total.Add(total, multiplyExactly(number, unit.length.Milliseconds()))
		rest = rest[len(match[0]):]
		if rest == "" {
			if first && multiplyExactly(number, 1).IsInt() {
				calendar = unit.calendar
			}
			break
		}
	}
	if !total.IsInt() || total.Cmp(big.NewRat(maxDuration.Milliseconds(), 1)) > 0 {
		return 0, 0, fmt.Errorf("%q must be whole milliseconds, and at most 366 days", text)
	}
	return time.Duration(total.Num().Int64()) * time.Millisecond, calendar, nil
}

func unitNamed(name string) (timeUnit, bool) {
	for _, unit := range timeUnits {
		if name == unit.word || name == unit.symbol || slices.Contains(unit.alternatives, name) {
			return unit, true
		}
	}
	return timeUnit{}, false
}

// multiplyExactly multiplies without rounding. The caller has made sure that decimal is a number.
func multiplyExactly(decimal string, factor int64) *big.Rat {
	number, _ := new(big.Rat).SetString(decimal)
	return number.Mul(number, big.NewRat(factor, 1))
}

// FormatDuration writes a length of time without zero parts: "2h", "1m30s", "7d".
func FormatDuration(length time.Duration) string {
	var text strings.Builder
	for _, unit := range timeUnits {
		if unit.length <= day && length >= unit.length {
			fmt.Fprintf(&text, "%d%s", length/unit.length, unit.symbol)
			length %= unit.length
		}
	}
	return cmp.Or(text.String(), "0s")
}
