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
