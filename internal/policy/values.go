package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// keyword is the form in which keys and fixed choices are compared: "Sliding Log" is sliding_log.
func keyword(text string) string { return check.Keyword(tidy(text)) }

// keys maps each key of a section to what reads its value.
type keys map[string]func(*node)

// section reads a mapping with fixed keys, and returns the line of each key that it found.
func (r *reading) section(n *node, readers keys) map[string]int {
	lines := map[string]int{}
	r.named(n, keyword, func(key string, e entry) {
		read, known := readers[key]
		if !known {
			r.faultAt(e.line, "unknown key %q%s", e.key, suggest.Hint(key, slices.Sorted(maps.Keys(readers))))
		} else if e.value.shape != nothing {
			lines[key] = e.line
			r.within(key, func() { read(e.value) })
		}
	})
	return lines
}

// named reads a mapping whose keys the file chooses. Keys that are equal once normalised are a fault.
func (r *reading) named(n *node, normalise func(string) string, read func(name string, e entry)) {
	if n.shape != mapping && n.shape != nothing {
		r.faultAt(n.line, "must be a mapping of key: value")
	}
	first := map[string]int{}
	for _, e := range n.entries {
		name := normalise(e.key)
		if line, repeated := first[name]; repeated {
			r.faultAt(e.line, "%q is given twice, first on line %d", e.key, line)
			continue
		}
		first[name] = e.line
		read(name, e)
	}
}

// into makes a reader that parses a scalar into a destination, which a fault leaves as it was.
func into[T any](r *reading, destination *T, parse func(string) (T, error)) func(*node) {
	return func(n *node) {
		if n.shape == list && len(n.items) == 1 {
			n = n.items[0]
		}
		if n.shape != scalar {
			r.faultAt(n.line, "must be a single value")
		} else if value, err := parse(n.text); err != nil {
			r.faultAt(n.line, "%v", err)
		} else {
			*destination = value
		}
	}
}

// intoList is [into] for a list, or for a lone value in its place.
func intoList[T any](r *reading, destination *[]T, parse func(string) (T, error)) func(*node) {
	return func(n *node) {
		*destination = []T{}
		for _, item := range n.asList() {
			into(r, destination, func(text string) ([]T, error) {
				value, err := parse(text)
				return append(*destination, value), err
			})(item)
		}
	}
}

func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		names := make([]string, len(choices))
		for i, choice := range choices {
			if names[i] = string(choice); names[i] == keyword(text) {
				return choice, nil
			}
		}
		return "", fmt.Errorf("unknown value %q%s", text, suggest.Hint(keyword(text), names))
	}
}

func parseBool(text string) (bool, error) {
	switch tidy(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false", text)
}

// validName keeps names safe in Redis keys, subjects, headers and metric labels.
var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9_.-]{0,63}$`)

func parseName(text string) (string, error) {
	name := check.Name(text)
	if !validName.MatchString(name) {
		return "", fmt.Errorf("%q is not a name: up to 64 of a-z 0-9 _ . -, starting with a letter or digit", text)
	}
	return name, nil
}

func parsePositiveDuration(text string) (time.Duration, error) {
	length, err := ParseDuration(text)
	if err == nil && length == 0 {
		err = fmt.Errorf("%q must be longer than zero", text)
	}
	return length, err
}

func countBetween[T int | int64](least, most T) func(string) (T, error) {
	return func(text string) (T, error) {
		count, err := parseCount(text)
		if err == nil && (count < int64(least) || count > int64(most)) {
			err = fmt.Errorf("%q must be from %d to %d", text, least, most)
		}
		return T(count), err
	}
}
