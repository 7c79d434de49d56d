package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// Matcher is a set of conditions, all of which must fit. An empty one fits every check.
type Matcher []condition

// condition fits when the field has any of the listed values.
type condition struct {
	field   Field
	written []string
	exact   map[string]bool
	// wildcards holds the literal pieces around the stars of each other value.
	wildcards [][]string
	networks  []netip.Prefix
}

// Fits says whether every condition holds.
func (m Matcher) Fits(call Call) bool { return m.misfit(call) == nil }

// misfit is the first condition that does not hold.
func (m Matcher) misfit(call Call) *condition {
	for i := range m {
		if !m[i].fits(call) {
			return &m[i]
		}
	}
	return nil
}

func (c *condition) fits(call Call) bool {
	if c.field.Name == scopesField {
		return slices.ContainsFunc(call.Scopes, c.lists)
	}
	for _, network := range c.networks {
		if network.Contains(call.Addr) {
			return true
		}
	}
	value := c.field.value(call)
	return value != "" && c.lists(value)
}

func (c *condition) lists(value string) bool {
	if c.exact[value] {
		return true
	}
	for _, pieces := range c.wildcards {
		if fitsWildcard(pieces, value) {
			return true
		}
	}
	return false
}

// fitsWildcard takes each piece at its first occurrence, which never needs to backtrack.
func fitsWildcard(pieces []string, value string) bool {
	rest, ok := strings.CutPrefix(value, pieces[0])
	for _, piece := range pieces[1 : len(pieces)-1] {
		if ok {
			_, rest, ok = strings.Cut(rest, piece)
		}
	}
	return ok && strings.HasSuffix(rest, pieces[len(pieces)-1])
}

func (c *condition) String() string { return c.field.Name + " " + strings.Join(c.written, " or ") }

// String describes the conditions in words.
func (m Matcher) String() string {
	parts := make([]string, len(m))
	for i := range m {
		parts[i] = m[i].String()
	}
	return strings.Join(parts, " and ")
}
