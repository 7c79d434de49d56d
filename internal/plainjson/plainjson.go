// Package plainjson reads the simple JSON that nearly every check is written in. It takes about half the time
// of a full decoder, as BenchmarkReaders in package check shows, and every caller but the Go client pays that time.
//
// Plain JSON is valid JSON whose strings are printable ASCII with no escape but \" and \\, and whose
// numbers are digits alone. A [Scanner] gives up on anything else, valid or not. Its caller then starts
// again with a full decoder, which also finds the words for any error.
package plainjson

import (
	"slices"
	"strings"
)

const (
	// maxDepth bounds the recursion over objects and arrays that are inside each other.
	maxDepth = 4
	// maxMembers bounds the search for a name that an object has twice.
	maxMembers = 20
)

// Scanner reads one text from its start. Once it has given up, every value that it reads is null.
type Scanner struct {
	text      string
	at, depth int
	gaveUp    bool
}

// NewScanner returns a scanner whose results are parts of the text.
func NewScanner(text string) Scanner { return Scanner{text: text} }

// GiveUp is for a caller that meets something which it cannot handle.
func (s *Scanner) GiveUp() { s.gaveUp, s.at = true, len(s.text) }

// Finished says that the whole text has been read, and that it was plain.
func (s *Scanner) Finished() bool { return s.Peek() == 0 && s.at == len(s.text) && !s.gaveUp }

// Offset is the number of bytes that have been read.
func (s *Scanner) Offset() int { return s.at }

// Peek returns the next byte that is not white space, or 0 at the end.
func (s *Scanner) Peek() byte {
	for ; s.at < len(s.text); s.at++ {
		if b := s.text[s.at]; b > ' ' || (b != ' ' && b != '\n' && b != '\r' && b != '\t') {
			return b
		}
	}
	return 0
}

// Value returns the next value as it was written.
func (s *Scanner) Value() string {
	first := s.Peek()
	start := s.at
	switch first {
	case '"':
		s.skipString()
	case '{':
		s.Members(func(string) { s.Value() })
	case '[':
		s.Elements(func() { s.Value() })
	case 't':
		s.skipWord("true")
	case 'f':
		s.skipWord("false")
	case 'n':
		s.skipWord("null")
	default:
		s.skipDigits()
	}
	if s.gaveUp {
		return "null"
	}
	return s.text[start:s.at]
}

// Elements reads an array, and calls visit for each element. Visit must read it.
func (s *Scanner) Elements(visit func()) {
	for more := s.open('[', ']'); more; more = s.next(']') {
		visit()
	}
}

// Members reads an object, and calls visit with each name. Visit must read the value. The scanner gives
// up on a name that has an escape or comes twice.
func (s *Scanner) Members(visit func(name string)) {
	seen := make([]string, 0, maxMembers)
	for more := s.open('{', '}'); more; more = s.next('}') {
		name := s.name()
		if s.gaveUp || len(seen) == maxMembers || slices.Contains(seen, name) {
			s.GiveUp()
			return
		}
		seen = append(seen, name)
		visit(name)
	}
}

// name reads a member's name and the colon after it.
func (s *Scanner) name() string {
	if s.Peek() == '"' {
		start := s.at + 1
		escaped := s.skipString()
		if end := s.at - 1; !escaped && s.take(':') {
			return s.text[start:end]
		}
	}
	s.GiveUp()
	return ""
}

// open enters an object or an array, and says whether anything is in it.
func (s *Scanner) open(opening, closing byte) bool {
	if !s.take(opening) || s.depth == maxDepth {
		s.GiveUp()
		return false
	}
	if s.take(closing) {
		return false
	}
	s.depth++
	return true
}

// next reads what follows a member or an element, and says whether another is to come.
func (s *Scanner) next(closing byte) bool {
	if s.take(',') {
		return true
	}
	if !s.take(closing) {
		s.GiveUp()
	}
	s.depth--
	return false
}

func (s *Scanner) take(b byte) bool {
	if s.Peek() != b {
		return false
	}
	s.at++
	return true
}

// standsForItself is true of the bytes that a plain string holds without an escape.
var standsForItself = func() (table [256]bool) {
	for b := ' '; b <= '~'; b++ {
		table[b] = b != '"' && b != '\\'
	}
	return table
}()

// skipString starts at the opening quote, and says whether the string had an escape.
func (s *Scanner) skipString() (escaped bool) {
	text, at := s.text, s.at+1
	for {
		for at < len(text) && standsForItself[text[at]] {
			at++
		}
		switch rest := text[at:]; {
		case strings.HasPrefix(rest, `"`):
			s.at = at + 1
			return escaped
		case strings.HasPrefix(rest, `\"`), strings.HasPrefix(rest, `\\`):
			at, escaped = at+2, true
		default:
			s.GiveUp()
			return escaped
		}
	}
}

func (s *Scanner) skipWord(word string) {
	if strings.HasPrefix(s.text[s.at:], word) {
		s.at += len(word)
	} else {
		s.GiveUp()
	}
}

// skipDigits leaves a fraction or an exponent unread, so that the scanner gives up at its next step.
func (s *Scanner) skipDigits() {
	start := s.at
	for s.at < len(s.text) && '0' <= s.text[s.at] && s.text[s.at] <= '9' {
		s.at++
	}
	if s.at == start || (s.text[start] == '0' && s.at > start+1) {
		s.GiveUp()
	}
}
