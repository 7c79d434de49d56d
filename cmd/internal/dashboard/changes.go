package dashboard

import (
	"context"
	"net/netip"
	"slices"
	"strings"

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

// askChanges reads every page of every kind of change. A limiter cannot be asked for one tenant's alone.
func (d *Dashboard) askChanges(ctx context.Context) (changeIndex, error) {
	all := changeList{Changes: []overrides.Change{}}
	for _, kind := range []overrides.Kind{overrides.Block, overrides.Limit, overrides.Tier} {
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

// within returns some of the blocks on parts of a network.
func (x *changeIndex) within(s subject) (found []overrides.Change) {
	asked, _ := check.ParseNetwork(s.Name) // It holds nothing unless the subject is an address.
	for _, blocked := range x.networks {
		if s.Kind == addressKind && blocked.network.Bits() > asked.Bits() && asked.Contains(blocked.network.Addr()) {
			found = append(found, blocked.block)
		}
	}
	return first(found, listedRows)
}

// changesOf returns a [problems.Facts.ChangesOf], which is nil if the index is.
func changesOf(x *changeIndex) func(about string) []overrides.Change {
	if x == nil {
		return nil
	}
	return func(about string) []overrides.Change {
		if tenant, isTenant := strings.CutPrefix(about, "tenant:"); isTenant {
			return x.of(subject{tenantKind, tenant})
		}
		caller, _ := parseCaller(about)
		return x.of(caller)
	}
}
