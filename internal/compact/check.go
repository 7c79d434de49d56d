package compact

import (
	"unicode/utf8"

	"github.com/weir/weir/subjects"
)

// A compact check is the marker, a byte that is 1 if it asks for headers, and each of its texts after
// one byte of length. Every byte but the texts' is ASCII, so the whole is valid UTF-8 exactly if they are.
const maxTextBytes = utf8.RuneSelf - 1

func textsOf(c *subjects.Check) [13]*string {
	return [...]*string{
		&c.Resource, &c.Service, &c.Operation, &c.User, &c.Token, &c.APIKey, &c.Tenant,
		&c.Node, &c.IP, &c.Account, &c.Tier, &c.Intent, &c.ID,
	}
}

// AppendCheck appends a check. It reports false, and appends nothing, if the check has no compact form.
func AppendCheck(to []byte, c *subjects.Check) (_ []byte, ok bool) {
	if c.Cost != 0 || c.Detail || len(c.Scopes)+len(c.Attrs)+len(c.Units) > 0 {
		return to, false
	}
	start := len(to)
	to = append(to, marker, 0)
	if c.Headers {
		to[start+1] = 1
	}
	for _, text := range textsOf(c) {
		if len(*text) > maxTextBytes {
			return to[:start], false
		}
		to = append(append(to, byte(len(*text))), *text...)
	}
	if !utf8.Valid(to[start:]) {
		return to[:start], false
	}
	return to, true
}

// ReadCheck sets the fields that a compact check has, and says whether it was well formed. They share
// one copy of the part.
func ReadCheck(part []byte, into *subjects.Check) bool {
	if !Is(part) || len(part) < 2 || part[1] > 1 || !utf8.Valid(part) {
		return false
	}
	into.Headers = part[1] == 1
	rest := string(part[2:])
	for _, text := range textsOf(into) {
		if rest == "" || rest[0] > maxTextBytes || int(rest[0]) >= len(rest) {
			return false
		}
		end := 1 + int(rest[0])
		*text, rest = rest[1:end], rest[end:]
	}
	return rest == ""
}
