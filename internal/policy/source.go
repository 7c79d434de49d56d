package policy

import (
	"context"
	"fmt"
	"sync/atomic"

	"go.uber.org/zap"
)

// Source holds the policy in force.
type Source struct{ current atomic.Pointer[Policy] }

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

func (s *Source) follow(ctx context.Context, updates <-chan []byte, log *zap.Logger) {
	for {
		select {
		case <-ctx.Done():
			return
		case text, open := <-updates:
			if !open {
				return
			}
			if next, err := Parse(text); err != nil {
				log.Error("the new policy is wrong; keeping the old one", zap.Error(err))
			} else {
				s.current.Store(next)
			}
		}
	}
}
