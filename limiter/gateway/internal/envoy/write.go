package envoy

import (
	"bytes"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// importedRule is the rule for one of Envoy's limits.
type importedRule struct {
	name string
	// source is the file and line of the descriptor.
	source string
	// The rule applies when all of match fit, and none of unless does.
	match, unless []condition
	per           []string
	limit         string
	shadow        bool
}

// condition fits when the field has any of the values.
type condition struct {
	field  string
	values []string
}

// writePolicy lays the rules out as a person would, with the notes as comments at the top.
func writePolicy(rules []importedRule, notes []Note) []byte {
	var out bytes.Buffer
	if len(notes) > 0 {
		out.WriteString("# Not carried over:\n")
	}
	for _, note := range notes {
		fmt.Fprintf(&out, "#   %s\n", oneLine(note.String()))
	}
	out.WriteString("version: 1\nrules:\n")
	for _, rule := range rules {
		fmt.Fprintf(&out, "  - name: %s # %s\n    match: %s\n", quoted(rule.name), oneLine(rule.source), flowMapping(rule.match))
		if len(rule.unless) > 0 {
			fmt.Fprintf(&out, "    unless: %s\n", anyOf(rule.unless))
		}
		fmt.Fprintf(&out, "    per: %s\n    algorithm: fixed_window\n    limit: %s\n", flowList(rule.per), rule.limit)
		if rule.shadow {
			out.WriteString("    shadow: true\n")
		}
	}
	return out.Bytes()
}

// anyOf writes conditions of which one is enough, which a policy takes as a list of mappings.
func anyOf(conditions []condition) string {
	if len(conditions) == 1 {
		return flowMapping(conditions)
	}
	entries := make([]string, len(conditions))
	for i := range conditions {
		entries[i] = flowMapping(conditions[i : i+1])
	}
	return "[" + strings.Join(entries, ", ") + "]"
}

func flowMapping(conditions []condition) string {
	pairs := make([]string, len(conditions))
	for i, c := range conditions {
		pairs[i] = quoted(c.field) + ": " + flowList(c.values)
		if len(c.values) == 1 {
			pairs[i] = quoted(c.field) + ": " + quoted(c.values[0])
		}
	}
	return "{" + strings.Join(pairs, ", ") + "}"
}

func flowList(values []string) string {
	items := make([]string, len(values))
	for i, value := range values {
		items[i] = quoted(value)
	}
	return "[" + strings.Join(items, ", ") + "]"
}

var plainScalar = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_./-]*$`)

// quoted adds quotes unless YAML is sure to read the text as it stands. Go's escapes are also YAML's.
func quoted(text string) string {
	if plainScalar.MatchString(text) && !strings.EqualFold(text, "null") {
		return text
	}
	return strconv.Quote(text)
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }
