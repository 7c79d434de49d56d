package policy

import "slices"

// Lacking returns the names of the fields in Per that a call does not have.
func (r *Rule) Lacking(call Call) (names []string) {
	for _, field := range r.Per {
		if field.value(call) == "" {
			names = append(names, field.Name)
		}
	}
	return names
}

// CountsCallerOf says whether a call has any of the fields by which the rule tells callers apart.
func (r *Rule) CountsCallerOf(call Call) bool {
	given := Rule{Per: slices.DeleteFunc(slices.Clone(r.Per), func(field Field) bool { return field.value(call) == "" })}
	return given.CountsCallers()
}
