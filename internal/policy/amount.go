package policy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// Amount is so much of a rule's unit.
type Amount struct {
	Count int64
	// Dollars says that Count is microusd, and is written as dollars.
	Dollars bool
}

// ParseAmount reads a whole number, such as "1 000" or "10k", or dollars, such as "$0.50".
func ParseAmount(text string) (amount Amount, err error) {
	if amount.Dollars = check.InDollars(text); amount.Dollars {
		amount.Count, err = check.ParseDollars(normaliseText(text))
	} else {
		amount.Count, err = parseCount(text)
	}
	return amount, err
}

// String writes the amount so that [ParseAmount] reads it back.
func (a Amount) String() string {
	if a.Dollars {
		return subjects.Dollars(a.Count)
	}
	return strconv.FormatInt(a.Count, 10)
}

// UnmarshalText reads the value of a flag.
func (a *Amount) UnmarshalText(text []byte) (err error) {
	*a, err = ParseAmount(string(text))
	return err
}

// MarshalJSON writes dollars as text, and any other amount as a number.
func (a Amount) MarshalJSON() ([]byte, error) {
	if a.Dollars {
		return json.Marshal(a.String())
	}
	return json.Marshal(a.Count)
}

// UnmarshalJSON reads a whole number, or a text that [ParseAmount] does.
func (a *Amount) UnmarshalJSON(data []byte) error {
	var text string
	if *a = (Amount{}); json.Unmarshal(data, &a.Count) == nil {
		return nil
	}
	if json.Unmarshal(data, &text) != nil {
		return errors.New(`must be a whole number, or a text such as "$20"`)
	}
	return a.UnmarshalText([]byte(text))
}

// MarshalYAML writes what [Amount.MarshalJSON] does.
func (a Amount) MarshalYAML() ([]byte, error) { return []byte(a.String()), nil }

// ShowDollars makes the document write each amount of money as dollars, for people to read.
func (d *Document) ShowDollars() {
	for _, rule := range d.Rules {
		if rule.Unit != subjects.MicroUSD {
			continue
		}
		for tier, amount := range rule.Included {
			rule.Included[tier] = Amount{amount.Count, true}
		}
		if capacity := cmp.Or(rule.Burst, rule.Queue); capacity != nil {
			capacity.Dollars = true
		}
	}
}

// CheckDollars returns an error unless the rule's amounts can be written as dollars.
func (r *Rule) CheckDollars() error {
	if r.Unit == subjects.MicroUSD {
		return nil
	}
	return fmt.Errorf(`rule %q counts %s, not dollars; those need "unit: %s"`, r.Name, cmp.Or(r.Unit, "calls"), subjects.MicroUSD)
}

// dollarKeys holds the keys of a rule under which the file has written dollars.
type dollarKeys map[string]bool

// parser returns the parser of the amounts under a key.
func (d dollarKeys) parser(key string, least int64) func(string) (int64, error) {
	return func(text string) (int64, error) {
		amount, err := ParseAmount(text)
		if err == nil && amount.Count < least {
			err = fmt.Errorf("%q must be from %d to %d", text, least, int64(MaxLimit))
		}
		d[key] = d[key] || amount.Dollars
		return amount.Count, err
	}
}

// checkDollars reports dollars in a rule of another unit. A rule of money has its limits written as dollars from here on.
func (r *fileReader) checkDollars(rule *Rule, dollars dollarKeys, lines map[string]int) {
	err := rule.CheckDollars()
	dollars["limit"], rule.Limit.Dollars = rule.Limit.Dollars, err == nil
	for tier, limit := range rule.ByTier {
		dollars["limit"], limit.Dollars = dollars["limit"] || limit.Dollars, err == nil
		rule.ByTier[tier] = limit
	}
	for _, key := range slices.Sorted(maps.Keys(dollars)) {
		if dollars[key] && err != nil {
			r.faultAt(lines[key], "%s: %v", key, err)
		}
	}
}
