package simulate

import (
	"bytes"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"
)

// label is what a console puts before a line: the service in Docker Compose, perhaps in colour, the pod
// in kubectl, or the time, host and program in the system's journal.
var label = regexp.MustCompile(`^(?:(?:\x1b\[[\d;]*m)*[\w.@-]+ +\| ?(?:\x1b\[0m ?)?|\[pod/[^ \]]+\] |` +
	`(?:[A-Z][a-z]{2} [ \d]\d [\d:]{8}|\d{4}-\d\d-\d\dT[\d:.+Z-]+) [\w.-]+ [\w.-]+(?:\[\d+\])?: )`)

// unwrapper takes off what containers and consoles put round the lines of a log, and joins those that they cut.
type unwrapper struct {
	// started holds the first parts of a line, for standard output and for standard error.
	started [2][]byte
	// label is the last that was found. Most lines have the label of the line before, and the pattern is slow.
	label []byte
}

// unwrap takes a line without its ending, and returns what the server wrote. That is nil until it is whole.
func (u *unwrapper) unwrap(line []byte) ([]byte, error) {
	if isBare(line) {
		return line, nil
	}
	if bytes.HasPrefix(line, []byte(dockerStart)) {
		return u.unwrapDocker(line)
	}
	rest, sameLabel := bytes.CutPrefix(line, u.label)
	inside, stream, ended := cutStamp(rest)
	if !sameLabel || (stream == "" && !isBare(inside)) {
		u.label = append(u.label[:0], label.Find(line)...)
		rest = line[len(u.label):]
		inside, stream, ended = cutStamp(rest)
	}
	if len(inside) == len(rest) {
		return rest, nil
	}
	return u.join(stream, inside, ended)
}

func (u *unwrapper) unwrapDocker(text []byte) ([]byte, error) {
	var log, stream string
	var line jsonLine
	err := line.read(text, func(name string, value gjson.Result) {
		switch name {
		case "log":
			log = line.string(name, value)
		case "stream":
			stream = line.string(name, value)
		}
	})
	if err != nil {
		return text, nil //nolint:nilerr // The format's parser counts it as unreadable.
	}
	part, ended := strings.CutSuffix(log, "\n")
	// Docker cuts lines at 16 KiB. A shorter one without an ending has only lost that to a collector.
	return u.join(stream, []byte(part), ended || len(part) < 16<<10)
}

// cutStamp takes off the time that --timestamps adds, if there is one. In a Kubernetes node's files, the stream
// follows, and then P for a part of a long line or F for its end.
func cutStamp(line []byte) (rest []byte, stream string, ended bool) {
	const date, digits = len("2027-01-04T"), "0123456789"
	stamp, rest, cut := bytes.Cut(line, []byte(" "))
	if !cut || len(stamp) <= date || stamp[4] != '-' || stamp[7] != '-' || stamp[date-1] != 'T' ||
		len(bytes.TrimLeft(stamp[:date-1], digits+"-")) > 0 || len(bytes.TrimLeft(stamp[date:], digits+":.+Z-")) > 0 {
		return line, "", true
	}
	for _, mark := range [...]string{"stdout F", "stdout P", "stderr F", "stderr P"} {
		if after, marked := bytes.CutPrefix(rest, []byte(mark)); marked && (len(after) == 0 || after[0] == ' ') {
			return after[min(1, len(after)):], mark[:len("stdout")], strings.HasSuffix(mark, "F")
		}
	}
	return rest, "", true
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
