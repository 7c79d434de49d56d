package role

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// Problems collects what is wrong with each part of a role, so that one part's recovery does not
// hide another's failure. A nil *Problems ignores what it is told.
type Problems struct {
	report func(error)

	mu     sync.Mutex
	byPart map[string]error
}

// NewProblems returns a collection that calls report whenever a part starts or stops failing.
// The error names every failing part, and is nil when there is none.
func NewProblems(report func(error)) *Problems {
	return &Problems{report: report, byPart: map[string]error{}}
}

// Set records why a part cannot work. A nil error records that it works.
func (p *Problems) Set(part string, err error) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, failing := p.byPart[part]; !failing && err == nil {
		return
	}
	delete(p.byPart, part)
	if err != nil {
		p.byPart[part] = fmt.Errorf("%s: %w", part, err)
	}
	var all []error
	for _, name := range slices.Sorted(maps.Keys(p.byPart)) {
		all = append(all, p.byPart[name])
	}
	p.report(errors.Join(all...))
}
