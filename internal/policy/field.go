package policy

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// Call is a check together with the tier that applies to it.
type Call struct {
	*check.Request
	AppliedTier string
	// price is that of the check's model. It is nil if there is none, or the check has no units.
	price *price
}

// Field is something about a check that a rule can match on or count by.
type Field struct {
	Name string
	// sent returns "" when the check lacks the field.
	sent func(Call) string
	// comparedAsName is true of a field that is compared as [check.Fold] writes it, and false of one that is
	// compared exactly.
	comparedAsName bool
}

// value returns the field as conditions compare it, or "" when the check lacks it.
func (f *Field) value(call Call) string {
	if f.comparedAsName {
		return check.Fold(f.sent(call))
	}
	return f.sent(call)
}

// counted returns the field as it goes into a counter's key. That is its value, but with the sigma that Greek
// puts at the end of a word, which is how such a name in lower case stands in the keys that are stored.
func (f *Field) counted(call Call) string {
	value := f.value(call)
	if !f.comparedAsName || !strings.Contains(value, "σ") {
		return value
	}
	return finalSigma.ReplaceAllString(value, "${1}ς${2}")
}

var finalSigma = regexp.MustCompile(`(\pL)σ(\PL|$)`)

// unfolded returns the field as it stands in the keys of stored formats 1 and 2.
func (f *Field) unfolded(call Call) string {
	if f.comparedAsName {
		return check.Name(f.sent(call))
	}
	return f.sent(call)
}

// These fields get special treatment somewhere in the package.
const (
	ipField        = "ip"
	subnetField    = "subnet"
	scopesField    = "scopes"
	principalField = "principal"
	tenantField    = "tenant"
	tierField      = "tier"
	nodeField      = "node"
	costField      = "cost"
	signedInField  = "authenticated"
)

var fields = []Field{
	{"user", func(c Call) string { return c.User }, false},
	{"token", func(c Call) string { return c.Token }, false},
	{"api_key", func(c Call) string { return c.APIKey }, false},
	{principalField, func(c Call) string { _, id := c.Principal(); return id }, false},
	{"account", func(c Call) string { return c.Account }, true},
	{"resource", func(c Call) string { return c.Resource }, true},
	{tenantField, func(c Call) string { return c.Tenant }, false},
	{nodeField, func(c Call) string { return c.Node }, false},
	{"intent", func(c Call) string { return c.Intent }, false},
	{"service", func(c Call) string { return c.Service }, true},
	{scopesField, func(c Call) string { return strings.Join(c.Scopes, ", ") }, false},
	{tierField, func(c Call) string { return c.AppliedTier }, true},
	{"operation", func(c Call) string { return c.Operation }, true},
	{signedInField, func(c Call) string { return strconv.FormatBool(!c.Anonymous()) }, true},
	{costField, func(c Call) string { return strconv.FormatInt(c.Cost, 10) }, false},
	{"id", func(c Call) string { return c.ID }, false},
	{ipField, func(c Call) string { return c.IP }, false},
	{subnetField, subnetOf, false},
}

func subnetOf(c Call) string {
	if !c.Addr.IsValid() {
		return ""
	}
	return check.Subnet(c.Addr).String()
}

// fieldName returns the standard spelling of a field, so "API Key" becomes api_key. In attrs.NAME and
// units.NAME, callers choose the NAME, so its hyphens stay.
func fieldName(written string) string {
	if strings.Contains(written, ".") {
		return check.Name(written)
	}
	return keyword(written)
}

func fieldNamed(written string) (Field, error) {
	name := fieldName(written)
	family, key, _ := strings.Cut(name, ".")
	switch folded := check.Fold(key); {
	case family == "attrs" && key != "":
		return Field{Name: name, sent: func(c Call) string { value, _ := entryNamed(c.Attrs, key, folded); return value }}, nil
	case family == "units" && key != "":
		return Field{Name: name, sent: func(c Call) string {
			amount, ok := c.Unit(key)
			if !ok {
				amount, ok = entryNamed(c.Units, key, folded)
			}
			if !ok {
				return ""
			}
			return strconv.FormatInt(amount, 10)
		}}, nil
	}
	known := []string{"attrs.NAME", "units.NAME"}
	for _, field := range fields {
		if field.Name == name {
			return field, nil
		}
		known = append(known, field.Name)
	}
	return Field{}, fmt.Errorf("unknown field %q%s", written, suggest.Hint(written, known))
}

// entryNamed finds one of a check's attrs or units by its name, or else by the folded form of that.
func entryNamed[V any](entries map[string]V, name, folded string) (value V, found bool) {
	if value, found = entries[name]; found {
		return value, true
	}
	chosen := "" // Of several spellings, the choice must not depend on the order of the map.
	for written, candidate := range entries {
		if written > chosen && check.Fold(written) == folded {
			chosen, value, found = written, candidate, true
		}
	}
	return value, found
}
