package subjects

import (
	"fmt"
	"strconv"
	"strings"
)

// The units of a call to a model. The first four do not overlap, and reasoning is output. The limiter works out
// the last two from them, where a check or a settlement does not give them.
const (
	InputTokens       = "input_tokens"
	CachedInputTokens = "cached_input_tokens"
	CacheWriteTokens  = "cache_write_tokens"
	OutputTokens      = "output_tokens"
	// Tokens is the sum of the four.
	Tokens = "tokens"
	// MicroUSD is their price in millionths of a dollar, by the policy's prices and the check's [ModelAttr].
	MicroUSD = "microusd"
)

// ModelAttr is the entry of a check's Attrs that names the model.
const ModelAttr = "model"

// Dollars writes an amount of [MicroUSD] exactly: "$20", "$0.50", "$0.000125".
func Dollars(microusd int64) string {
	sign, amount := "", uint64(microusd)
	if microusd < 0 {
		sign, amount = "-", -amount
	}
	whole, millionths := amount/1e6, amount%1e6
	if millionths == 0 {
		return fmt.Sprintf("%s$%d", sign, whole)
	}
	return fmt.Sprintf("%s$%d.%02d%s", sign, whole, millionths/1e4, strings.TrimRight(fmt.Sprintf("%04d", millionths%1e4), "0"))
}

// FormatWithUnit writes an amount together with its unit, which may be empty: "$0.50", "4000 tokens", "7".
func FormatWithUnit(amount int64, unit string) string {
	if unit == "" || unit == MicroUSD {
		return FormatAmount(amount, unit)
	}
	return FormatAmount(amount, unit) + " " + unit
}

// FormatAmount writes an amount of a unit for people to read: [MicroUSD] as dollars, and any other as its number.
func FormatAmount(amount int64, unit string) string {
	if unit == MicroUSD {
		return Dollars(amount)
	}
	return strconv.FormatInt(amount, 10)
}
