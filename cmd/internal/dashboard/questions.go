package dashboard

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

const (
	// statusWait is how long replicas have to answer. Their number is unknown, so a poll always lasts this long.
	statusWait = 750 * time.Millisecond
	// listedRows is how many live changes, and how many cooldowns, a page is sent.
	listedRows = 100
	// maxListPages is how many pages of one listing are read.
	maxListPages = 400
)

func (d *Dashboard) askReplicas(ctx context.Context) ([]replica, error) {
	ctx, cancel := context.WithTimeout(ctx, statusWait)
	defer cancel()
	asked := d.now()
	statuses, err := admin.ShowLimiters.Gather(ctx, d.ifAllowed)
	if err != nil {
		return nil, err
	}
	if len(statuses) == 0 && ctx.Err() != nil {
		return nil, fmt.Errorf("no limiter answered within %v", statusWait)
	}
	replicas := d.history.record(asked, statuses)
	if len(statuses) == 0 {
		return nil, nats.ErrNoResponders
	}
	return replicas, nil
}

func (d *Dashboard) askRoster(ctx context.Context) (admin.Roster, error) {
	return admin.ListReplicas.Call(ctx, d.ifAllowed, struct{}{})
}

// hasRole says whether the roster knows of any replica of a role, running or not.
func (d *Dashboard) hasRole(ctx context.Context, role string) bool {
	roster := d.roster.read(ctx).Data
	return roster != nil && slices.ContainsFunc(roster.Replicas, func(r admin.Replica) bool { return r.Role == role })
}

// askGateways sends no request in a deployment without a gateway, whose permissions may not allow one.
func (d *Dashboard) askGateways(ctx context.Context) ([]admin.GatewayStatus, error) {
	if !d.hasRole(ctx, "gateway") {
		return []admin.GatewayStatus{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, statusWait)
	defer cancel()
	statuses, err := admin.ShowGateways.Gather(ctx, d.ifAllowed)
	if err == nil && len(statuses) == 0 {
		err = fmt.Errorf("no gateway answered within %v", statusWait)
	}
	return statuses, err
}

func (d *Dashboard) askAlerts(ctx context.Context) (admin.AlertStatus, error) {
	return admin.ShowAlerts.Call(ctx, d.ifAllowed, struct{}{})
}

func (d *Dashboard) askPolicy(ctx context.Context) (policy.Document, error) {
	whole, err := admin.ShowPolicy.All(ctx, d.ifAllowed, admin.PolicyRequest{})
	return whole.Document, err
}

// cooldownList is some cooldowns, newest first. Total also counts those that are left out.
type cooldownList struct {
	Cooldowns []admin.Cooldown `json:"cooldowns"`
	Total     int              `json:"total"`
}

// askCooldowns sends no request while the limiters report no cooldown, because they answer only if
// their policy has one.
func (d *Dashboard) askCooldowns(ctx context.Context) (cooldownList, error) {
	all := []admin.Cooldown{}
	replicas, _ := d.replicas.peek()
	if replicas.Data == nil {
		replicas = d.replicas.read(ctx)
	}
	if replicas.Data != nil && slices.ContainsFunc(*replicas.Data, func(r replica) bool { return !r.Silent && r.Cooldowns > 0 }) {
		listed, err := admin.ListCooldowns.UpTo(ctx, d.ifAllowed, admin.CooldownsRequest{}, maxListPages)
		if err != nil {
			return cooldownList{}, err
		}
		all = append(all, listed.Cooldowns...)
	}
	slices.SortStableFunc(all, func(a, b admin.Cooldown) int { return b.Since.Compare(a.Since) })
	return cooldownList{all, len(all)}, nil
}

func (l *cooldownList) newest() cooldownList {
	return cooldownList{first(l.Cooldowns, listedRows), l.Total}
}

// of returns the newest cooldowns that concern a subject.
func (l *cooldownList) of(s subject) cooldownList {
	own := slices.DeleteFunc(slices.Clone(l.Cooldowns), func(c admin.Cooldown) bool {
		return !s.isTenant(c.Tenant) && !s.isCaller(c.Principal) && !s.isCaller(c.IP)
	})
	return cooldownList{first(own, listedRows), len(own)}
}
