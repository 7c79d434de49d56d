package check

import (
	"fmt"
	"maps"
	"math/big"
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/subjects"
)

// TokenKinds are the units into which a call's tokens are split. Output is the last.
var TokenKinds = [...]string{subjects.InputTokens, subjects.CachedInputTokens, subjects.CacheWriteTokens, subjects.OutputTokens}

// IsModelUnit says whether the unit is a kind of token, their sum or their price.
func IsModelUnit(unit string) bool {
	return unit == subjects.Tokens || unit == subjects.MicroUSD || slices.Contains(TokenKinds[:], unit)
}

// HasTokens says whether the units hold tokens, of one kind or in all.
func HasTokens(units map[string]int64) bool {
	_, found := units[subjects.Tokens]
	for i := 0; !found && i < len(TokenKinds); i++ {
		_, found = units[TokenKinds[i]]
	}
	return found
}

// CanSettle says whether a check that reserved these units can be settled in another. Nobody knows beforehand
// which kinds of token a call will use, so reserving any tokens is enough for all of them, and for their price.
func CanSettle(reserved map[string]int64, unit string) bool {
	_, found := reserved[unit]
	return found || (IsModelUnit(unit) && HasTokens(reserved))
}

// settledUnits returns the reserved amounts, each replaced by the actual one where that is given.
func settledUnits(reserved, actual map[string]int64) (map[string]int64, error) {
	settled := maps.Clone(reserved)
	for name, amount := range actual {
		if !CanSettle(reserved, name) {
			return nil, &subjects.Error{
				Code:    subjects.BadRequest,
				Message: fmt.Sprintf("units.%s: the check reserved none; reserve 0 to settle it later", name),
			}
		}
		settled[name] = amount
	}
	return settled, nil
}

var (
	dollarSign    = regexp.MustCompile(`^(?:(?:us)?\$|usd) ?| ?(?:\$|usd)$`)
	dollarDigits  = regexp.MustCompile(`^(\d{0,20}|[1-9]\d{0,2}(?:[ ,_'’]\d{3}){1,5})(\.\d{1,20})? ?([km]?)$`)
	digitGrouping = strings.NewReplacer(" ", "", ",", "", "_", "", "'", "", "’", "")
	// "$1.500" is fifteen hundred in some countries. Nobody who means a dollar and a half writes the last zero.
	ambiguousDollars = regexp.MustCompile(`^[1-9]\d{0,2}\.\d\d0$`)
)

// InDollars says whether the text is marked as dollars, as "$20" and "20 USD" are.
func InDollars(text string) bool { return dollarSign.MatchString(Name(text)) }

// ParseDollars reads "$20", "$0.50", "$1,000" or "$1.5k" as microusd.
func ParseDollars(text string) (int64, error) {
	if digits := dollarSign.ReplaceAllString(Name(text), ""); ambiguousDollars.MatchString(digits) {
		return 0, fmt.Errorf("%q is ambiguous; write $%s or $%s", text, strings.ReplaceAll(digits, ".", ""), digits[:len(digits)-1])
	}
	return ParseMillionths(text)
}

// ParseMillionths reads dollars, with or without their sign, as whole millionths. A point always starts the fraction.
func ParseMillionths(text string) (int64, error) {
	match := dollarDigits.FindStringSubmatch(dollarSign.ReplaceAllString(Name(text), ""))
	if match == nil || match[1]+match[2] == "" {
		return 0, fmt.Errorf("%.64q is not an amount of dollars such as $20 or $0.50", text)
	}
	amount, _ := new(big.Rat).SetString(digitGrouping.Replace(match[1]) + match[2]) // The pattern lets only numbers through.
	amount.Mul(amount, big.NewRat(map[string]int64{"": 1e6, "k": 1e9, "m": 1e12}[match[3]], 1))
	switch {
	case !amount.IsInt():
		return 0, fmt.Errorf("%.64q has more than six decimal places", text)
	case amount.Cmp(big.NewRat(MaxAmount, 1)) > 0:
		return 0, fmt.Errorf("%.64q is more than %s", text, subjects.Dollars(MaxAmount))
	}
	return amount.Num().Int64(), nil
}
