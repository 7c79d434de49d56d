package policy

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
)

// Source holds the policy in force.
type Source struct {
	current atomic.Pointer[Policy]

	// reloading is held while a policy is taken up, and guards the functions.
	reloading sync.Mutex
	prepare   func(*Policy)
	onReload  func(*Policy)
}

// Follow parses text, or the platform preset if it is nil, and then each text that arrives on
// updates until ctx ends. A wrong update is logged, and the policy in force stays.
func Follow(ctx context.Context, text []byte, updates <-chan []byte, log *zap.Logger) (*Source, error) {
	if text == nil {
		text = []byte("extends: " + Platform)
	}
	first, err := Parse(text)
	if err != nil {
		return nil, fmt.Errorf("policy: %w", err)
	}
	source := new(Source)
	source.current.Store(first)
	if updates != nil {
		go source.follow(ctx, updates, log)
	}
	return source, nil
}

// Current is the policy in force. A reload replaces it, so comparing pointers shows a change.
func (s *Source) Current() *Policy { return s.current.Load() }

// Prepare calls a function with the policy in force, and from then on with each new policy just before
// it takes effect. It replaces the function of an earlier call.
func (s *Source) Prepare(prepare func(*Policy)) {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	s.prepare = prepare
	prepare(s.Current())
}

func (s *Source) takeUp(next *Policy) {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	next.rememberPrices(s.Current())
	if s.prepare != nil {
		s.prepare(next)
	}
	s.current.Store(next)
	if s.onReload != nil {
		s.onReload(next)
	}
}

// OnReload sets the function that is called with each new policy, once it is in force.
func (s *Source) OnReload(call func(*Policy)) {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	s.onReload = call
}

func (s *Source) follow(ctx context.Context, updates <-chan []byte, log *zap.Logger) {
	for {
		select {
		case <-ctx.Done():
			return
		case text, open := <-updates:
			if !open {
				return
			}
			next, err := Parse(text)
			if err != nil {
				log.Error("the new policy is wrong; keeping the old one", zap.Error(err))
				continue
			}
			s.takeUp(next)
		}
	}
}
