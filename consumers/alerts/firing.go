package alerts

import (
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
)

const (
	// One alert may have up to maxPages pages open at once, and may send as many within pagingWindow,
	// with some extra room for a tenant that has none. When more subjects than that fire, it is a storm:
	// the others are held back, and one more page, the group page, stands for them all.
	maxPages     = 10
	pagingWindow = 10 * time.Minute
	// groupSubject is the subject of the group page, which lists up to maxGroupList of its members.
	groupSubject = "many"
	maxGroupList = 100
	// repeatGroupAfter is the least time before the group page is sent again because it has new members.
	repeatGroupAfter = 5 * time.Minute
	// maxFiring is how many subjects of one alert fire at once. Any more wait until some resolve.
	maxFiring = 10_000
	// maxChanges is how many subjects of one alert may fire in a round, and how many may resolve, so
	// that a storm of one alert does not delay the others.
	maxChanges = 250
)

// firingAlerts holds the subjects for which one alert is firing, as the alert stream records them.
// From that and from the alert's detector, it works out what to publish next.
type firingAlerts struct {
	bySubject map[string]*firingAlert
	// capacity is maxFiring, except in tests.
	capacity int
	overflow
	// recentPages has the pages of the last pagingWindow, each with its tenant.
	recentPages map[pageKey]string

	// group is the group page while it is firing, and otherwise nil.
	group            *admin.Alert
	groupPublishedAt time.Time
	// groupHasGrown says that the group has gained members since it was last published.
	groupHasGrown bool
}

type firingAlert struct {
	admin.Alert
	// lastBreaching is the last time that the subject was seen past the threshold.
	lastBreaching time.Time
}

// pageKey tells a page from a later one for the same subject.
type pageKey struct {
	subject string
	since   time.Time
}

func newFiringAlerts() *firingAlerts {
	return &firingAlerts{bySubject: map[string]*firingAlert{}, capacity: maxFiring, recentPages: map[pageKey]string{}}
}

// record takes in a change that has been published. After a failure the same changes may be read
// again, in order, and they then lead to the same subjects firing.
func (f *firingAlerts) record(change admin.Alert, now time.Time) {
	isGroup, isFiring := len(change.Group) > 0, change.Status == admin.Firing
	switch {
	case isGroup && isFiring:
		f.group, f.groupPublishedAt, f.groupHasGrown = &change, now, false
	case isGroup:
		f.group = nil
	case isFiring:
		f.bySubject[change.Subject] = &firingAlert{change, now}
		f.groupHasGrown = f.groupHasGrown || change.Held == admin.Grouped
		if change.Held == "" && now.Sub(change.Since) < pagingWindow {
			f.recentPages[pageKey{change.Subject, change.Since}] = change.Tenant
		}
	default:
		delete(f.bySubject, change.Subject)
	}
}

// changes returns what must be published to bring the alert stream into line with the detector.
// It records none of them; the caller does that for each one that it has published.
func (f *firingAlerts) changes(r round) []admin.Alert {
	// While old events are being read, a sum can only grow, so it is safe to fire on. A latest report
	// is not: an old "Redis is down" may be followed by its "Redis is up".
	if r.behind && r.goesByLatestReport() {
		return nil
	}
	var breaching tenantBySubject // It stays empty for an alert that is off, so that all of it resolves.
	if r.detector != nil {
		breaching = r.detector.breaching(r.now)
	}
	return slices.Concat(f.groupChange(r), f.toFire(r, breaching), f.toResolve(r, breaching))
}

// toFire returns an alert for each breaching subject that is not firing yet, and for each that fired
// under a silence which has now ended.
func (f *firingAlerts) toFire(r round, breaching tenantBySubject) (changes []admin.Alert) {
	firing, openPages, recentPages := f.allowances(r.now)
	for subject, tenant := range breaching {
		alert := admin.Alert{Name: r.name, Status: admin.Firing, Severity: r.severity, Subject: subject, Since: r.now}
		known := f.bySubject[subject]
		switch {
		case known != nil:
			known.lastBreaching, alert = r.now, known.Alert
		case firing.hasRoomFor(tenant):
			firing.take(tenant)
		default:
			f.overflow = overflow{happened: true, tenant: firing.largest}
			continue
		}
		// This is why an alert fires once: a subject that is firing is not published again, unless
		// a silence has so far kept it from on-call.
		if (known != nil && known.Held != admin.Silenced) || len(changes) >= maxChanges {
			continue
		}
		silenced := !r.silences.until(r.name, subject, r.now).IsZero()
		switch {
		case silenced && known != nil:
			continue
		case silenced:
			alert.Held = admin.Silenced
		case r.name == admin.TestAlert, openPages.hasRoomFor(tenant) && recentPages.hasRoomFor(tenant):
			alert.Held = ""
			openPages.take(tenant)
			recentPages.take(tenant)
		default:
			alert.Held = admin.Grouped
		}
		r.detector.describe(&alert, r.now)
		changes = append(changes, alert)
	}
	return changes
}

// allowances returns the room that is left for subjects to fire, for pages to be open at once, and
// for pages within pagingWindow.
func (f *firingAlerts) allowances(now time.Time) (firing, openPages, recentPages *allowance) {
	firing, openPages, recentPages = newAllowance(f.capacity), newAllowance(maxPages), newAllowance(maxPages)
	for _, alert := range f.bySubject {
		firing.take(alert.Tenant)
		if alert.Held == "" {
			openPages.take(alert.Tenant)
		}
	}
	maps.DeleteFunc(f.recentPages, func(page pageKey, _ string) bool { return now.Sub(page.since) >= pagingWindow })
	for _, tenant := range f.recentPages {
		recentPages.take(tenant)
	}
	return firing, openPages, recentPages
}

// toResolve returns a resolution for each firing subject that is no longer breaching, if its detector agrees.
func (f *firingAlerts) toResolve(r round, breaching tenantBySubject) (changes []admin.Alert) {
	for subject, alert := range f.bySubject {
		if _, still := breaching[subject]; still || len(changes) == maxChanges {
			continue
		}
		if r.detector == nil || (!r.behind && r.detector.mayResolve(subject, r.now.Sub(alert.lastBreaching), r.upToDateFor)) {
			changes = append(changes, resolved(alert.Alert, r.now))
		}
	}
	return changes
}

func resolved(alert admin.Alert, now time.Time) admin.Alert {
	alert.Status, alert.Until = admin.Resolved, now
	alert.Summary = resolvedSummary(&alert)
	return alert
}

// groupChange returns the group page if it is due to fire, to be repeated or to resolve.
func (f *firingAlerts) groupChange(r round) []admin.Alert {
	var members []*firingAlert
	for _, alert := range f.bySubject {
		if alert.Held == admin.Grouped {
			members = append(members, alert)
		}
	}
	switch {
	case len(members) == 0 && f.group != nil:
		return []admin.Alert{resolved(*f.group, r.now)}
	case len(members) == 0 || !r.silences.until(r.name, groupSubject, r.now).IsZero():
		return nil
	case f.group != nil && (!f.groupHasGrown || r.now.Sub(f.groupPublishedAt) < repeatGroupAfter):
		return nil
	}
	slices.SortFunc(members, func(a, b *firingAlert) int { return b.Since.Compare(a.Since) }) // The newest are listed.
	group := admin.Alert{Name: r.name, Status: admin.Firing, Severity: members[0].Severity, Subject: groupSubject, Since: r.now}
	if f.group != nil {
		group.Severity, group.Since = f.group.Severity, f.group.Since
	}
	for _, member := range members[:min(len(members), maxGroupList)] {
		group.Group = append(group.Group, displayed(member.Subject))
	}
	group.Count = int64(len(members))
	group.Summary = groupSummary(&group)
	return []admin.Alert{group}
}
