package admin

// This file has the wording that pages, commands and the dashboard share.

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"github.com/weir/weir/internal/policy"
)

// plainWord matches a text that needs no quoting, either for a reader or for a shell.
var plainWord = regexp.MustCompile(`^[\pL\pN_@%+:,./-]+$`)

// Quoted puts a caller's text in quotes if it could pass for a part of the sentence around it.
func Quoted(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}

// Flag writes a flag whose value is a caller's text. A value that starts with a dash is joined to the
// flag, so that it is not read as another flag.
func Flag(flag, value string) string {
	if strings.HasPrefix(value, "-") {
		return flag + "=" + shellWord(value)
	}
	return flag + " " + shellWord(value)
}

// Argument writes a caller's text as the first argument of a command. No flag may follow it.
func Argument(value string) string {
	if strings.HasPrefix(value, "-") {
		return "-- " + shellWord(value)
	}
	return shellWord(value)
}

// shellWord writes a caller's text as one argument, on one line, in which a shell expands nothing.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	// Single quotes do for printable text. A backslash needs the $'…' form below, because the fish
	// shell takes it as an escape even within single quotes.
	if !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == '\\' }) {
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var word strings.Builder
	for _, b := range []byte(text) {
		fmt.Fprintf(&word, `\x%02x`, b)
	}
	return "$'" + word.String() + "'"
}

// Plural writes a count of things.
func Plural[N int | int64](count N, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// WithoutRedis says in a sentence what a policy's rules do while Redis fails.
func WithoutRedis(p *policy.Policy) string {
	rules := map[policy.FailureMode]int{}
	for _, rule := range p.Rules {
		if rule.Limited && !rule.Shadow {
			rules[rule.OnStoreFailure]++
		}
	}
	var effects []string
	add := func(mode policy.FailureMode, effect string) {
		if rules[mode] > 0 {
			effects = append(effects, effect+" under "+Plural(rules[mode], "rule"))
		}
	}
	add(policy.FailClosed, "are refused")
	add(policy.FailLocal, "are counted by each limiter alone")
	add(policy.FailOpen, "pass unlimited")
	if len(effects) == 0 {
		return "No rule needs it."
	}
	return "Until it is back, calls " + strings.Join(effects, ", and ") + "."
}

// Warning says that limiters differ in their policy, and whose this answer is. It is empty if they agree.
func (s Source) Warning() string {
	if len(s.Others) == 0 {
		return ""
	}
	return fmt.Sprintf("This is policy %s, as process %s has it. Another is in force in %s.", s.Policy, s.Process, strings.Join(s.Others, ", "))
}
