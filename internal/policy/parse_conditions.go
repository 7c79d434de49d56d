package policy

import (
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/weir/weir/internal/check"
)

// maxMatchers bounds a list of conditions. Those of a rule that may apply are tried one by one.
const maxMatchers = 100

// anyOfReader returns a reader for a match or an unless: one set of conditions, or a list of them.
// None of the matchers that it reads is empty.
func (r *fileReader) anyOfReader(destination *AnyOf) func(*node) {
	return func(n *node) {
		if n.shape == list && (len(n.items) == 0 || len(n.items) > maxMatchers) {
			r.faultAt(n.line, "a list must have from 1 to %d entries; one entry can give a field any number of values", maxMatchers)
			return
		}
		for _, item := range n.asList() {
			var matcher Matcher
			before := len(r.faults)
			r.matcherReader(&matcher)(item)
			if len(matcher) > 0 {
				*destination = append(*destination, matcher)
			} else if n.shape == list && len(r.faults) == before {
				r.faultAt(item.line, "an empty entry would fit every check")
			}
		}
	}
}

// matcherReader returns a reader for one set of conditions.
func (r *fileReader) matcherReader(destination *Matcher) func(*node) {
	return func(n *node) {
		r.eachEntry(n, fieldName, func(_ string, e entry) {
			field, err := fieldNamed(e.key)
			if err != nil {
				r.faultAt(e.line, "%v", err)
				return
			}
			c := condition{field: field, exact: map[string]bool{}}
			r.inSection(field.Name, func() {
				if len(e.value.asList()) == 0 {
					r.faultAt(e.line, `needs a value; "*" stands for any`)
				}
				intoList(r, &c.written, c.add)(e.value)
				r.checkValues(&c, e.line)
			})
			c.buildTables()
			*destination = append(*destination, c)
		})
	}
}

// checkValues reports values that are well formed but would never match as they were meant to.
func (r *fileReader) checkValues(c *condition, line int) {
	for _, value := range c.written {
		if c.field.Name == tierField && c.exact[value] {
			r.checkLater(line, func() error { return r.policy.CheckTier(value) })
		}
		r.warnOfSpelling(line, value)
		const oneValue = "%q is one value; write several as a list, such as [%[1]s]"
		if c.field.comparedAsName && strings.Contains(value, ",") {
			r.faultAt(line, oneValue, value)
		} else if strings.Contains(value, ", ") { // An id may hold a comma.
			r.warnAt(line, oneValue, value)
		}
	}
}

// warnOfSpelling reports a value that looks right on the screen, but is probably not what callers send.
func (r *fileReader) warnOfSpelling(line int, value string) {
	if strings.IndexAny(value, "“”„‘’") == 0 {
		r.warnAt(line, "%q starts with a typographic quote, which YAML takes as part of the value; use a straight one", value)
	}
	if !norm.NFC.IsNormalString(value) {
		r.warnAt(line, "%+q is compared exactly, and callers are more likely to spell it %+q", value, norm.NFC.String(value))
	}
}

// add puts one more value in the condition, and returns its standard spelling.
func (c *condition) add(value string) (string, error) {
	if c.field.comparedAsName {
		value = check.Fold(value)
	}
	switch name := c.field.Name; {
	case value == "":
		return "", fmt.Errorf("an empty value never matches; %q stands for any", "*")
	case value == "*": // It stands for any value of any field, so it is not parsed as one.
	case name == ipField, name == subnetField:
		network, err := check.ParseNetwork(value)
		c.networks = append(c.networks, network)
		return network.String(), err
	case name == costField, strings.HasPrefix(name, "units."):
		if !strings.Contains(value, "*") {
			amount, err := parseCount(value)
			if err != nil {
				return "", err
			}
			value = strconv.FormatInt(amount, 10)
		}
	case name == signedInField:
		signedIn, err := parseBool(value)
		if err != nil {
			return "", err
		}
		value = strconv.FormatBool(signedIn)
	}
	if strings.Contains(value, "*") {
		c.wildcards = append(c.wildcards, wildcard(strings.Split(value, "*")))
	} else {
		c.exact[value] = true
	}
	return value, nil
}
