package policy

import (
	"fmt"
	"slices"
	"strings"
)

// Fault is something wrong, or doubtful, on a line of a policy file.
type Fault struct {
	Line    int    `json:"line"`
	Message string `json:"message"`
}

func (f Fault) String() string { return fmt.Sprintf("line %d: %s", f.Line, f.Message) }

// Faults is the error of a wrong file: everything wrong with it, in the order of its lines.
type Faults []Fault

func (f Faults) Error() string {
	lines := make([]string, len(f))
	for i, fault := range f {
		lines[i] = fault.String()
	}
	return strings.Join(lines, "\n")
}

func (f Faults) sorted() Faults {
	slices.SortStableFunc(f, func(a, b Fault) int { return a.Line - b.Line })
	return slices.Compact(f)
}

// report collects what is wrong with a file, each message led by the section it was found in.
type report struct {
	faults, warnings Faults
	path             string
}

// maxFaults keeps a file that is no policy at all from filling the screen or the memory.
const maxFaults = 1000

func (r *report) faultAt(line int, format string, args ...any) {
	if len(r.faults) < maxFaults {
		r.faults = append(r.faults, Fault{line, r.path + fmt.Sprintf(format, args...)})
	}
}

func (r *report) warnAt(line int, format string, args ...any) {
	r.warnings = append(r.warnings, Fault{line, r.path + fmt.Sprintf(format, args...)})
}

func (r *report) within(section string, read func()) {
	outer := r.path
	r.path += section + ": "
	read()
	r.path = outer
}
