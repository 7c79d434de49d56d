package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// keyword is the form in which keys and fixed choices are compared: "Sliding Log" is sliding_log.
func keyword(text string) string { return check.Keyword(normaliseText(text)) }

// keyReaders maps each key of a section to the function that reads its value.
type keyReaders map[string]func(*node)

// readKeys reads a mapping whose keys are fixed. It returns the line of each key that had a value, so
// a line of 0 means that the key was not given.
func (r *fileReader) readKeys(n *node, readers keyReaders) map[string]int {
	lines := map[string]int{}
	r.eachEntry(n, keyword, func(key string, e entry) {
		read, known := readers[key]
		if !known {
			r.faultAt(e.line, "unknown key %q%s", e.key, suggest.Hint(key, slices.Sorted(maps.Keys(readers))))
		} else if e.value.shape != absent {
			lines[key] = e.line
			r.inSection(key, func() { read(e.value) })
		}
	})
	return lines
}

// eachEntry reads a mapping whose keys the file chooses. Two keys that are equal once normalised are a fault.
func (r *fileReader) eachEntry(n *node, normalise func(string) string, read func(name string, e entry)) {
	if n.shape != mapping && n.shape != absent {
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

// parseScalar parses a node that holds one value. If it cannot, it reports a fault and returns false.
func parseScalar[T any](r *fileReader, n *node, parse func(string) (T, error)) (value T, ok bool) {
	if n.shape == list && len(n.items) == 1 {
		n = n.items[0]
	}
	if n.shape != scalar {
		r.faultAt(n.line, "must be a single value")
		return value, false
	}
	value, err := parse(n.text)
	if err != nil {
		r.faultAt(n.line, "%v", err)
	}
	return value, err == nil
}

// into returns a reader that parses one value into the destination. A fault leaves that unchanged.
func into[T any](r *fileReader, destination *T, parse func(string) (T, error)) func(*node) {
	return func(n *node) {
		if value, ok := parseScalar(r, n, parse); ok {
			*destination = value
		}
	}
}

// intoList returns a reader that replaces the destination with the valid items of a list.
func intoList[T any](r *fileReader, destination *[]T, parse func(string) (T, error)) func(*node) {
	return func(n *node) {
		*destination = []T{}
		for _, item := range n.asList() {
			if value, ok := parseScalar(r, item, parse); ok {
				*destination = append(*destination, value)
			}
		}
	}
}

// oneOf returns a parser that accepts only the given keywords.
func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		names := make([]string, len(choices))
		for i, choice := range choices {
			names[i] = string(choice)
			if names[i] == keyword(text) {
				return choice, nil
			}
		}
		return "", fmt.Errorf("unknown value %q%s", text, suggest.Hint(keyword(text), names))
	}
}

func parseBool(text string) (bool, error) {
	switch normaliseText(text) {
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

// countBetween returns a parser of whole numbers from least to most.
func countBetween[T int | int64](least, most T) func(string) (T, error) {
	return func(text string) (T, error) {
		count, err := parseCount(text)
		if err == nil && (count < int64(least) || count > int64(most)) {
			err = fmt.Errorf("%q must be from %d to %d", text, least, most)
		}
		return T(count), err
	}
}

// Fault is something wrong, or doubtful, on a line of a policy file.
type Fault struct {
	Line    int    `json:"line"`
	Message string `json:"message"`
}

func (f Fault) String() string { return fmt.Sprintf("line %d: %s", f.Line, f.Message) }

// Faults is the error of an invalid file. It lists everything wrong, in the order of the lines.
type Faults []Fault

func (f Faults) Error() string { return strings.Join(convertEach(f, Fault.String), "\n") }

func (f Faults) sorted() Faults {
	slices.SortStableFunc(f, func(a, b Fault) int { return a.Line - b.Line })
	return slices.Compact(f)
}

// findings collects what is wrong with a file.
type findings struct {
	faults, warnings Faults
	// path names the section being read, such as "rules: login: ". Each message starts with it.
	path string
}

// maxFaults keeps a file that is no policy at all from filling the screen or the memory.
const maxFaults = 1000

func (f *findings) faultAt(line int, format string, args ...any) {
	if len(f.faults) < maxFaults {
		f.faults = append(f.faults, Fault{line, f.path + fmt.Sprintf(format, args...)})
	}
}

func (f *findings) warnAt(line int, format string, args ...any) {
	f.warnings = append(f.warnings, Fault{line, f.path + fmt.Sprintf(format, args...)})
}

// inSection calls read with the section added to the path.
func (f *findings) inSection(section string, read func()) {
	outer := f.path
	f.path += section + ": "
	read()
	f.path = outer
}
