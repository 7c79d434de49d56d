package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
)

const (
	defaultReplicaWait = 750 * time.Millisecond
	// listedRows is how many live changes, and how many cooldowns, a page is sent.
	listedRows = 100
	// maxListPages is how many pages of one listing are read.
	maxListPages = 400
)

func (d *Dashboard) askReplicas(ctx context.Context) ([]replica, error) {
	ctx, cancel := context.WithTimeout(ctx, d.replicaWait)
	defer cancel()
	asked := d.now()
	statuses, err := admin.ShowLimiters.Gather(ctx, d.ifAllowed)
	if err != nil {
		return nil, err
	}
	if len(statuses) == 0 && ctx.Err() != nil {
		return nil, fmt.Errorf("no limiter answered within %v", d.replicaWait)
	}
	replicas := d.history.record(asked, statuses)
	if len(statuses) == 0 {
		return nil, nats.ErrNoResponders
	}
	return replicas, nil
}

// lastPoll waits for a poll of the limiters only if there has been none.
func (d *Dashboard) lastPoll(ctx context.Context) problems.Answer[[]replica] {
	if replicas, _ := d.replicas.peek(); replicas.Data != nil {
		return replicas
	}
	return d.replicas.read(ctx)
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
	ctx, cancel := context.WithTimeout(ctx, d.replicaWait)
	defer cancel()
	statuses, err := admin.ShowGateways.Gather(ctx, d.ifAllowed)
	if err == nil && len(statuses) == 0 {
		err = fmt.Errorf("no gateway answered within %v", d.replicaWait)
	}
	return statuses, err
}

func (d *Dashboard) askAlerts(ctx context.Context) (admin.AlertStatus, error) {
	return admin.ShowAlerts.Call(ctx, d.ifAllowed, struct{}{})
}

func (d *Dashboard) askPolicy(ctx context.Context) (admin.PolicyPage, error) {
	return admin.ShowPolicy.All(ctx, d.ifAllowed, admin.PolicyRequest{})
}

// policyDocument returns nil if no limiter has answered yet.
func (d *Dashboard) policyDocument(ctx context.Context) *policy.Document {
	return convert(d.policy.read(ctx), func(page *admin.PolicyPage) policy.Document { return page.Document }).Data
}

// askKeys returns the first page of a tenant's or a user's keys, or the key that has a fingerprint.
func (d *Dashboard) askKeys(ctx context.Context, s subject) (admin.Keys, error) {
	request := map[subjectKind]admin.KeysRequest{tenantKind: {Tenant: s.Name}, userKind: {User: s.Name}, fingerprintKind: {IDs: []string{s.Name}}}[s.Kind]
	return admin.ListKeys.Call(ctx, d.ifAllowed, request)
}

// askKeyNames returns [state.KeyNames].
func (d *Dashboard) askKeyNames(ctx context.Context) (map[string]string, error) {
	var request admin.KeysRequest
	for _, listed := range cmp.Or(d.alerts.read(ctx).Data, new(admin.AlertStatus)).Principals {
		if id, isKey := strings.CutPrefix(listed.Principal, check.APIKey+":"); isKey {
			request.IDs = append(request.IDs, id)
		}
	}
	names := map[string]string{}
	if request.IDs == nil {
		return names, nil
	}
	found, err := admin.ListKeys.Call(ctx, d.ifAllowed, request)
	for _, key := range found.Keys {
		names[check.APIKey+":"+key.ID] = key.Name
	}
	return names, err
}

// cooldownList is some cooldowns, newest first. Total also counts those that are left out.
type cooldownList struct {
	Cooldowns []admin.Cooldown `json:"cooldowns"`
	Total     int              `json:"total"`
}

// askCooldowns sends no request while the limiters report no cooldown.
func (d *Dashboard) askCooldowns(ctx context.Context) (cooldownList, error) {
	all := []admin.Cooldown{}
	replicas := d.lastPoll(ctx)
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
