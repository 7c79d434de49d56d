package policy

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// Call is a check together with the tier that applies to it.
type Call struct {
	*check.Request
	AppliedTier string
}

// Field is something about a check that a rule can match on or count by.
type Field struct {
	Name string
	// value returns "" when the check lacks the field.
	value func(Call) string
	// comparedAsName is true of a field that is compared as [check.Name] writes it, and false of one that is
	// compared exactly.
	comparedAsName bool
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
	{"resource", func(c Call) string { return check.Name(c.Resource) }, true},
	{tenantField, func(c Call) string { return c.Tenant }, false},
	{nodeField, func(c Call) string { return c.Node }, false},
	{"intent", func(c Call) string { return c.Intent }, false},
	{"service", func(c Call) string { return check.Name(c.Service) }, true},
	{scopesField, func(c Call) string { return strings.Join(c.Scopes, ", ") }, false},
	{tierField, func(c Call) string { return c.AppliedTier }, true},
	{"operation", func(c Call) string { return check.Name(c.Operation) }, true},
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
	switch family, key, _ := strings.Cut(name, "."); {
	case family == "attrs" && key != "":
		return Field{Name: name, value: func(c Call) string { return c.Attrs[key] }}, nil
	case family == "units" && key != "":
		return Field{Name: name, value: func(c Call) string {
			if amount, ok := c.Units[key]; ok {
				return strconv.FormatInt(amount, 10)
			}
			return ""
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
