package dashboard

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin/alertadmin"
	"github.com/weir/weir/internal/admin/gatewayadmin"
	"github.com/weir/weir/internal/admin/limiteradmin"
	"github.com/weir/weir/internal/admin/rosteradmin"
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
	statuses, err := ifAllowed(ctx, d, limiteradmin.StatusSubject, limiteradmin.Statuses)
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

func (d *Dashboard) askRoster(ctx context.Context) (rosteradmin.Roster, error) {
	return ifAllowed(ctx, d, rosteradmin.ListSubject, rosteradmin.Ask)
}

// hasRole says whether the roster knows of any replica of a role, running or not.
func (d *Dashboard) hasRole(ctx context.Context, role string) bool {
	roster := d.roster.read(ctx).Data
	return roster != nil && slices.ContainsFunc(roster.Replicas, func(r rosteradmin.Replica) bool { return r.Role == role })
}

// askGateways sends no request in a deployment without a gateway, whose permissions may not allow one.
func (d *Dashboard) askGateways(ctx context.Context) ([]gatewayadmin.Status, error) {
	if !d.hasRole(ctx, "gateway") {
		return []gatewayadmin.Status{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, statusWait)
	defer cancel()
	statuses, err := ifAllowed(ctx, d, gatewayadmin.StatusSubject, gatewayadmin.Statuses)
	if err == nil && len(statuses) == 0 {
		err = fmt.Errorf("no gateway answered within %v", statusWait)
	}
	return statuses, err
}

func (d *Dashboard) askAlerts(ctx context.Context) (alertadmin.Status, error) {
	return call[alertadmin.Status](ctx, d, alertadmin.StatusSubject, struct{}{})
}

func (d *Dashboard) askPolicy(ctx context.Context) (policy.Document, error) {
	return ifAllowed(ctx, d, limiteradmin.PolicySubject, limiteradmin.AskPolicy)
}

// cooldownList is some cooldowns, newest first. Total also counts those that are left out.
type cooldownList struct {
	Cooldowns []limiteradmin.Cooldown `json:"cooldowns"`
	Total     int                     `json:"total"`
}

// askCooldowns sends no request while the limiters report no cooldown, because they answer only if
// their policy has one.
func (d *Dashboard) askCooldowns(ctx context.Context) (cooldownList, error) {
	all := []limiteradmin.Cooldown{}
	replicas, _ := d.replicas.peek()
	if replicas.Data == nil {
		replicas = d.replicas.read(ctx)
	}
	more := replicas.Data != nil && slices.ContainsFunc(*replicas.Data, func(r replica) bool { return !r.Silent && r.Cooldowns > 0 })
	for after, pages := "", 0; more && pages < maxListPages; pages++ {
		page, err := call[limiteradmin.Cooldowns](ctx, d, limiteradmin.CooldownListSubject, limiteradmin.ListCooldowns{After: after})
		if err != nil {
			return cooldownList{}, err
		}
		all = append(all, page.Cooldowns...)
		after, more = page.Next, page.Next != ""
	}
	slices.SortStableFunc(all, func(a, b limiteradmin.Cooldown) int { return b.Since.Compare(a.Since) })
	return cooldownList{all, len(all)}, nil
}

func (l *cooldownList) newest() cooldownList {
	return cooldownList{first(l.Cooldowns, listedRows), l.Total}
}

// of returns the newest cooldowns that concern a subject.
func (l *cooldownList) of(s subject) cooldownList {
	own := slices.DeleteFunc(slices.Clone(l.Cooldowns), func(c limiteradmin.Cooldown) bool {
		return !s.isTenant(c.Tenant) && !s.isCaller(c.Principal) && !s.isCaller(c.IP)
	})
	return cooldownList{first(own, listedRows), len(own)}
}
