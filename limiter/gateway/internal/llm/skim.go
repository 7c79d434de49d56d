package llm

import "bytes"

const (
	// maxDepth and maxPath bound the place of a value. One that lies deeper has the path of its ancestor.
	maxDepth = 16
	maxPath  = 192
	// maxValue is how much of a name or a value is kept.
	maxValue = 128
)

// skimmer goes through JSON that arrives in parts, in a fixed amount of memory. A decoder would hold each
// string whole, and one of a reply can be megabytes long. It checks nothing, and survives anything.
type skimmer struct {
	// path is the names that lead to the present value, each after a dot, as in ".choices.delta.content".
	// It does not show arrays.
	path []byte
	// open holds the objects and arrays that have begun, and depth counts them.
	open  [maxDepth]container
	depth int
	// value is the start of the name, string or literal that is being read. A string keeps its escapes.
	value []byte

	inString, inName, escaped bool
	// closed says that the outermost value has ended.
	closed bool
}

type container struct {
	pathLength uint8
	isObject   bool
}

// visitor is told what a skimmer finds.
type visitor interface {
	// text is given the contents of a string, in one or more parts, before scalar is called for it.
	text(part []byte)
	// scalar is called for each string, number, true, false and null.
	scalar(value []byte, quoted bool)
}

func (s *skimmer) reset() { *s = skimmer{path: s.path[:0], value: s.value[:0]} }

// name is the last name of the path.
func (s *skimmer) name() []byte { return s.path[bytes.LastIndexByte(s.path, '.')+1:] }

func (s *skimmer) skim(data []byte, v visitor) {
	for i := 0; i < len(data); i++ {
		if s.inString {
			i += s.readString(data[i:], v)
			continue
		}
		switch b := data[i]; b {
		case '"':
			s.inString, s.value = true, s.value[:0]
		case '{', '[':
			if s.depth < maxDepth {
				s.open[s.depth] = container{uint8(len(s.path)), b == '{'}
			}
			s.depth++
			s.beginMember()
		case '}', ']':
			s.endLiteral(v)
			s.beginMember()
			s.depth, s.inName = max(0, s.depth-1), false
			s.closed = s.depth == 0
		case ',':
			s.endLiteral(v)
			s.beginMember()
		case ':', ' ', '\t', '\r', '\n':
		default:
			if len(s.value) < maxValue {
				s.value = append(s.value, b)
			}
		}
	}
}

func (s *skimmer) beginMember() {
	s.inName = false
	if 0 < s.depth && s.depth <= maxDepth {
		inner := s.open[s.depth-1]
		s.path, s.inName = s.path[:inner.pathLength], inner.isObject
	}
}

func (s *skimmer) endLiteral(v visitor) {
	if len(s.value) > 0 {
		v.scalar(s.value, false)
		s.value = s.value[:0]
	}
}

// readString reads on in a string, and returns the index of its closing quote, or else the length of data.
func (s *skimmer) readString(data []byte, v visitor) (end int) {
	end = s.findQuote(data)
	if s.inName && end < len(data) && len(s.value) == 0 { // Nearly every name comes whole, and needs no copy.
		s.enter(data[:min(end, maxValue)])
		return end
	}
	s.value = append(s.value, data[:min(end, maxValue-len(s.value))]...)
	if !s.inName {
		v.text(data[:end])
	}
	if end == len(data) {
		return end
	}
	if s.inName {
		s.enter(s.value)
	} else {
		v.scalar(s.value, true)
	}
	s.inString, s.value = false, s.value[:0]
	return end
}

func (s *skimmer) enter(name []byte) {
	if len(s.path)+len(name) < maxPath {
		s.path = append(append(s.path, '.'), name...)
	}
	s.inString, s.inName = false, false
}

// findQuote returns the index of the first quote that is not escaped, or else the length of data.
func (s *skimmer) findQuote(data []byte) int {
	for from := 0; ; {
		end := len(data)
		if at := bytes.IndexByte(data[from:], '"'); at >= 0 {
			end = from + at
		}
		start := end
		for start > from && data[start-1] == '\\' {
			start--
		}
		escaped := ((end-start)%2 == 1) != (s.escaped && start == from)
		if s.escaped = escaped && end == len(data); !escaped || end == len(data) {
			return end
		}
		from = end + 1
	}
}
