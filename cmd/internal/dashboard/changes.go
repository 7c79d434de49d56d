package dashboard

import (
	"context"
	"net/netip"
	"slices"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
)

// changeList is some live changes, newest first. Total also counts those that are left out.
type changeList struct {
	Changes []overrides.Change `json:"changes"`
	Total   int                `json:"total"`
	// Cut lists the kinds that have more changes than the dashboard reads.
	Cut []overrides.Kind `json:"cut,omitempty"`
}

// changeIndex is all the live changes, which can be looked up by whom they concern.
type changeIndex struct {
	all       changeList
	bySubject map[subject][]overrides.Change
	networks  []blockedNetwork
}

type blockedNetwork struct {
	network netip.Prefix
	block   overrides.Change
}

func (d *Dashboard) askChanges(ctx context.Context) (changeIndex, error) {
	return d.listChanges(ctx, overrides.Block, overrides.Limit, overrides.Tier)
}

// listChanges reads every page of some kinds of change. A limiter cannot be asked for one tenant's alone.
func (d *Dashboard) listChanges(ctx context.Context, kinds ...overrides.Kind) (changeIndex, error) {
	all := changeList{Changes: []overrides.Change{}}
	for _, kind := range kinds {
		listing, err := admin.ByKind[kind].List.UpTo(ctx, d.ifAllowed, overrides.ListRequest{}, maxListPages)
		if err != nil {
			return changeIndex{}, err
		}
		all.Changes = append(all.Changes, listing.Changes...)
		if listing.Next != "" {
			all.Cut = append(all.Cut, kind)
		}
	}
	all.Total = len(all.Changes)
	slices.SortFunc(all.Changes, func(a, b overrides.Change) int { return b.Since.Compare(a.Since) })
	return indexChanges(all), nil
}

func indexChanges(all changeList) changeIndex {
	index := changeIndex{all: all, bySubject: map[subject][]overrides.Change{}}
	for _, change := range all.Changes {
		concerned := subject{tenantKind, change.Tenant}
		switch {
		case change.IP != "":
			network, _ := netip.ParsePrefix(change.IP) // A limiter stores only valid ones.
			index.networks = append(index.networks, blockedNetwork{network, change})
			continue
		case change.User != "":
			concerned = subject{userKind, change.User}
		case change.Fingerprint != "":
			concerned = subject{fingerprintKind, change.Fingerprint}
		}
		index.bySubject[concerned] = append(index.bySubject[concerned], change)
	}
	return index
}

func (x *changeIndex) newest() changeList {
	return changeList{first(x.all.Changes, listedRows), x.all.Total, x.all.Cut}
}

// of returns the changes that concern a subject. For an address or a network, they are the blocks
// that cover all of it.
func (x *changeIndex) of(s subject) []overrides.Change {
	found := append([]overrides.Change{}, x.bySubject[s]...)
	if s.Kind != addressKind {
		return found
	}
	asked, _ := check.ParseNetwork(s.Name) // The subject was made from a valid one.
	for _, blocked := range x.networks {
		if blocked.network.Bits() <= asked.Bits() && blocked.network.Contains(asked.Addr()) {
			found = append(found, blocked.block)
		}
	}
	return found
}

// blocksOn returns the blocks that stop a check.
func (x *changeIndex) blocksOn(r *check.Request) []overrides.Change {
	found := slices.Concat(x.of(subject{tenantKind, r.Tenant}), x.of(subject{userKind, r.User}))
	for _, fingerprint := range r.Fingerprints() {
		found = append(found, x.of(subject{fingerprintKind, fingerprint})...)
	}
	for _, blocked := range x.networks {
		if blocked.network.Contains(r.Addr) {
			found = append(found, blocked.block)
		}
	}
	return slices.DeleteFunc(found, func(c overrides.Change) bool { return c.Kind != overrides.Block || (c.Anonymous && !r.Anonymous()) })
}

// alertStatus is what the alerts role says, with a [shownAlert] in place of each firing alert.
type alertStatus struct {
	admin.AlertStatus
	Firing []shownAlert `json:"firing"`
}

// shownAlert is a firing alert, with what has been done about it.
type shownAlert struct {
	admin.Alert
	// Change is a live change of the kind that the alert's command makes: a block on its subject, or
	// a limit for its tenant and rule. Running the command would replace it.
	Change *overrides.Change `json:"change,omitempty"`
}

// withChanges finds the change, if any, that belongs to each alert. The index may be nil.
func withChanges(alerts []admin.Alert, x *changeIndex) []shownAlert {
	shown := make([]shownAlert, len(alerts))
	for i, alert := range alerts {
		shown[i].Alert = alert
		concerned, isCaller := callerOf(alert)
		if alert.Name == admin.TenantBudget {
			concerned = subject{tenantKind, alert.Tenant}
		}
		if x == nil || concerned.Name == "" {
			continue
		}
		for _, change := range x.of(concerned) {
			if isCaller || (change.Kind == overrides.Limit && change.Rule == alert.Rule) {
				shown[i].Change = &change
				break
			}
		}
	}
	return shown
}

// callerOf returns the principal, address or network that an alert is about, if it is about one.
func callerOf(alert admin.Alert) (subject, bool) {
	switch alert.Name {
	case admin.TokenHits, admin.AnonymousIPHits, admin.SubnetSurge:
		return parseCaller(alert.Subject)
	}
	return subject{}, false
}
