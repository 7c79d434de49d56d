package service

import (
	"context"
	"fmt"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
)

// grant adds to a tenant's quota. A repeat adds nothing, and so is not audited.
func (s *service) grant(ctx context.Context, r overrides.GrantRequest) (overrides.Granted, error) {
	granted, err := s.Overrides.Grant(ctx, s.Engine.Policy(), r)
	if err == nil && !granted.Duplicate {
		detail := fmt.Sprintf("%d until %s", granted.Amount, granted.Until.Format(time.RFC3339))
		if r.ID != "" {
			detail += " (id " + r.ID + ")"
		}
		event := events.OperatorAct("grant", r.By, r.Reason)
		event.Tenant, event.Rule, event.Detail = granted.Tenant, granted.Rule, detail
		s.audit(event)
	}
	return granted, err
}
