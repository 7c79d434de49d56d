package policy

import "encoding/json"

// LimitDocument is a rule's limit in a [Document], by tier. One limit for all tiers has the key "",
// and is written as a plain value.
type LimitDocument map[string]string

func (r *Rule) limitDocument() LimitDocument {
	if r.ByTier == nil {
		return LimitDocument{"": r.Limit.String()}
	}
	written := LimitDocument{}
	for tier, limit := range r.ByTier {
		written[tier] = limit.String()
	}
	return written
}

// MarshalYAML returns the limit as a policy file has it.
func (d LimitDocument) MarshalYAML() (any, error) { return d.asWritten(), nil }

// MarshalJSON writes the limit as a policy file has it.
func (d LimitDocument) MarshalJSON() ([]byte, error) { return json.Marshal(d.asWritten()) }

func (d LimitDocument) asWritten() any {
	if single, ok := d[""]; ok {
		return single
	}
	return map[string]string(d)
}

// UnmarshalJSON reads either form.
func (d *LimitDocument) UnmarshalJSON(data []byte) error {
	var single string
	if json.Unmarshal(data, &single) == nil {
		*d = LimitDocument{"": single}
		return nil
	}
	return json.Unmarshal(data, (*map[string]string)(d))
}

// ConditionsList is a match or an unless in a [Document]. A list of one is written without the list.
type ConditionsList []Conditions

func (a AnyOf) document() ConditionsList { return convertEach(a, Matcher.document) }

// MarshalYAML returns the conditions as a policy file has them.
func (l ConditionsList) MarshalYAML() (any, error) { return l.asWritten(), nil }

// MarshalJSON writes the conditions as a policy file has them.
func (l ConditionsList) MarshalJSON() ([]byte, error) { return json.Marshal(l.asWritten()) }

func (l ConditionsList) asWritten() any {
	if len(l) == 1 {
		return l[0]
	}
	return []Conditions(l)
}

// UnmarshalJSON reads either form.
func (l *ConditionsList) UnmarshalJSON(data []byte) error {
	var single Conditions
	if json.Unmarshal(data, &single) == nil {
		*l = ConditionsList{single}
		return nil
	}
	return json.Unmarshal(data, (*[]Conditions)(l))
}
