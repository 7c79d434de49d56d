package simulate

import (
	"bytes"
	"regexp"

	"github.com/go-json-experiment/json"
)

var (
	// label is what a console puts before a line: the service in Docker Compose, perhaps in colour, the pod
	// in kubectl, or the time, host and program in the system's journal.
	label = regexp.MustCompile(`^(?:(?:\x1b\[[\d;]*m)*[\w.@-]+ +\| ?(?:\x1b\[0m ?)?|\[pod/[^ \]]+\] |` +
		`(?:[A-Z][a-z]{2} [ \d]\d [\d:]{8}|\d{4}-\d\d-\d\dT[\d:.+Z-]+) [\w.-]+ [\w.-]+(?:\[\d+\])?: )`)
	// stamp is the time that --timestamps adds. In a Kubernetes node's files, the stream follows, and then P
	// for a part of a long line or F for its end.
	stamp = regexp.MustCompile(`^\d{4}-\d\d-\d\dT[\d:.+Z-]+ (?:(stdout|stderr) ([FP])(?: |$))?`)
)

// unwrapper takes off what containers and consoles put round the lines of a log, and joins those that they cut.
type unwrapper struct {
	// started holds the first parts of a line, for standard output and for standard error.
	started [2][]byte
}

// unwrap takes a line without its ending, and returns what the server wrote. That is nil until it is whole.
func (u *unwrapper) unwrap(line []byte) ([]byte, error) {
	if isBare(line) {
		return line, nil
	}
	if bytes.HasPrefix(line, []byte(dockerStart)) {
		var entry struct {
			Log    string `json:"log"`
			Stream string `json:"stream"`
		}
		if json.Unmarshal(line, &entry, asServersWrite) != nil {
			return line, nil //nolint:nilerr // The format's parser counts it as unreadable.
		}
		part, ended := bytes.CutSuffix([]byte(entry.Log), []byte("\n"))
		// Docker cuts lines at 16 KiB. A shorter one without an ending has only lost that to a collector.
		return u.join(entry.Stream, part, ended || len(part) < 16<<10)
	}
	line = line[len(label.Find(line)):]
	found := stamp.FindSubmatch(line)
	if found == nil {
		return line, nil
	}
	return u.join(string(found[1]), line[len(found[0]):], string(found[2]) != "P")
}

const dockerStart = `{"log":`

// isBare recognises most lines that have no wrapper, far faster than the patterns can.
func isBare(line []byte) bool {
	first, rest, _ := bytes.Cut(line, []byte(" "))
	if bytes.HasPrefix(first, []byte("{")) {
		return !bytes.HasPrefix(first, []byte(dockerStart))
	}
	return bytes.HasPrefix(rest, []byte("- "))
}

func (u *unwrapper) join(stream string, part []byte, ended bool) ([]byte, error) {
	started := &u.started[0]
	if stream == "stderr" {
		started = &u.started[1]
	}
	if len(*started) <= maxLineBytes {
		*started = append(*started, part...)
	}
	if !ended {
		return nil, nil
	}
	line := *started
	if *started = line[:0]; len(line) > maxLineBytes {
		return nil, errLineTooLong
	}
	return line, nil
}
