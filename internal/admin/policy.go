package admin

// A large policy, or an explanation under one, does not fit in one NATS message, and is sent in pages.

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// PolicyRequest asks for a page of the policy.
type PolicyRequest struct {
	// After is the Next of the previous page.
	After string `json:"after,omitempty"`
}

// PolicyPage has some of the policy's tiers, tenants, bypasses and rules, and all its other sections.
type PolicyPage struct {
	policy.Document
	Source Source `json:"source,omitzero"`
	Next   string `json:"next,omitempty"`
}

// PolicyPager cuts the replies about one policy into pages.
type PolicyPager struct {
	Policy *policy.Policy
	// Digest is the same on every replica that has the same policy.
	Digest string

	document policy.Document
	entries  []entry[policy.Document]
}

// entry is the smallest part of a reply, such as a rule. It is never split between pages.
type entry[Page any] struct {
	bytes int
	addTo func(*Page)
}

// DigestOf returns a short hash of a policy.
func DigestOf(document policy.Document) string {
	text, _ := json.Marshal(document) // Plain fields always encode.
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:4])
}

// NewPolicyPager does the work that all requests about the policy share.
func NewPolicyPager(p *policy.Policy) *PolicyPager {
	document := p.Document()
	pager := &PolicyPager{Policy: p, Digest: DigestOf(document), document: document}
	add := func(bytes int, addTo func(*policy.Document)) {
		pager.entries = append(pager.entries, entry[policy.Document]{bytes, addTo})
	}
	for _, name := range slices.Sorted(maps.Keys(document.Tiers)) {
		tier := document.Tiers[name]
		add(sizeOf(name)+sizeOf(tier), func(page *policy.Document) { page.Tiers[name] = tier })
	}
	for _, id := range slices.Sorted(maps.Keys(document.Tenants)) {
		tenant := document.Tenants[id]
		add(sizeOf(id)+sizeOf(tenant), func(page *policy.Document) { page.Tenants[id] = tenant })
	}
	for _, bypass := range document.Bypass {
		add(sizeOf(bypass), func(page *policy.Document) { page.Bypass = append(page.Bypass, bypass) })
	}
	for _, rule := range document.Rules {
		add(sizeOf(rule), func(page *policy.Document) { page.Rules = append(page.Rules, rule) })
	}
	return pager
}

// PolicyPage returns as much of the policy after the cursor as fits in maxBytes of JSON.
func (p *PolicyPager) PolicyPage(source Source, after string, maxBytes int) (PolicyPage, error) {
	page := p.document
	page.Tiers = map[string]policy.TierDocument{}
	page.Tenants = map[string]policy.TenantDocument{}
	page.Bypass = nil
	page.Rules = []policy.RuleDocument{}
	next, err := fill(&page, p.entries, p.Digest, after, maxBytes-sizeOf(source))
	return PolicyPage{page, source, next}, err
}

// ExplainedPage returns as many of the rules after the cursor as fit in maxBytes of JSON. The page's
// decision has the gates of those rules only.
func (p *PolicyPager) ExplainedPage(whole Explained, after string, maxBytes int) (Explained, error) {
	page := whole
	page.Rules = []policy.RuleExplanation{}
	gates := map[string][]subjects.Gate{}
	if whole.Decision != nil {
		page.Decision = new(*whole.Decision)
		page.Decision.Gates = nil
		for _, gate := range whole.Decision.Gates {
			gates[gate.Rule] = append(gates[gate.Rule], gate)
		}
	}
	entries := make([]entry[Explained], len(whole.Rules))
	for i, rule := range whole.Rules {
		entries[i] = entry[Explained]{sizeOf(rule) + sizeOf(gates[rule.Rule]), func(page *Explained) {
			page.add([]policy.RuleExplanation{rule}, gates[rule.Rule])
		}}
	}
	next, err := fill(&page, entries, p.Digest, after, maxBytes)
	page.Next = next
	return page, err
}

func (e *Explained) add(rules []policy.RuleExplanation, gates []subjects.Gate) {
	e.Rules = append(e.Rules, rules...)
	if e.Decision != nil {
		e.Decision.Gates = append(e.Decision.Gates, gates...)
	}
}

// fill adds the entries after the cursor to the page while they fit, but always at least one. It
// returns the next cursor, or "" at the end. A cursor is the policy's digest and the number of
// entries already sent, so any replica with that policy can send the next page.
func fill[Page any](page *Page, entries []entry[Page], digest, after string, maxBytes int) (next string, err error) {
	start := 0
	if after != "" {
		earlierDigest, sent, _ := strings.Cut(after, ".")
		start, err = strconv.Atoi(sent)
		if err != nil || start < 0 {
			return "", rpc.BadRequest("after: must be the next of an earlier reply")
		}
		if earlierDigest != digest {
			return "", rpc.Errorf(subjects.Unavailable, "the policy has changed since the first page, or the replicas differ; ask again from the start")
		}
	}
	const omittedKeys = 100 // Room for "next", and for the keys that are left out while they are empty.
	size := sizeOf(page) + omittedKeys
	for i := start; i < len(entries); i++ {
		size += entries[i].bytes
		if size > maxBytes && i > start {
			return fmt.Sprintf("%s.%d", digest, i), nil
		}
		entries[i].addTo(page)
	}
	return "", nil
}

// sizeOf returns the bytes that a value takes in JSON, with the comma or colon after it.
func sizeOf(value any) int {
	text, _ := json.Marshal(value) // Plain fields always encode.
	return len(text) + 1
}

func (p *PolicyPage) addPage(page PolicyPage) {
	if p.Tenants == nil {
		p.Tenants = map[string]policy.TenantDocument{}
	}
	maps.Copy(p.Tiers, page.Tiers)
	maps.Copy(p.Tenants, page.Tenants)
	p.Bypass = append(p.Bypass, page.Bypass...)
	p.Rules = append(p.Rules, page.Rules...)
}

// addPage keeps the decision of the first page.
func (e *Explained) addPage(page Explained) {
	var gates []subjects.Gate
	if page.Decision != nil {
		gates = page.Decision.Gates
	}
	e.add(page.Rules, gates)
}
