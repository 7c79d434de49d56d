package alerts

import (
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/alertadmin"
)

const (
	// An alert pages for at most maxPaged subjects at once, and as many within pagingSpan. The
	// others are grouped into one more page.
	maxPaged   = 10
	pagingSpan = 10 * time.Minute
	// regroupAfter is the least time before a storm's page is repeated for its new members.
	regroupAfter = 5 * time.Minute
	groupSubject = "many"
	maxGroupList = 100
	// maxFiring subjects of one alert fire at once. Any more wait until some resolve.
	maxFiring = 10_000
	// maxChanges of one alert are made in a round, so that its storm does not hold up the others.
	maxChanges = 250
)

// book is what has been published of one alert. It decides what to publish next.
type book struct {
	firing map[string]*entry
	// pages are those of the last pagingSpan.
	pages map[page]struct{}

	group     *alertadmin.Alert
	announced time.Time // when the group was last published
	joined    bool      // whether it has gained members since
}

type entry struct {
	alertadmin.Alert
	lastOver time.Time
}

type page struct {
	subject string
	since   time.Time
}

// round is the circumstances in which an alert is judged.
type round struct {
	alarm
	now time.Time
	// steady is how long events have been read without a break, and is negative during one.
	// Nothing resolves then, since the events that keep it firing may be the ones unread.
	steady   time.Duration
	silences silences
}

func newBook() *book { return &book{firing: map[string]*entry{}, pages: map[page]struct{}{}} }

// record takes in a published alert. Recording the same ones again changes nothing.
func (b *book) record(alert alertadmin.Alert, now time.Time) {
	firing := alert.Status == alertadmin.Firing
	switch {
	case len(alert.Group) > 0 && firing:
		b.group, b.announced, b.joined = &alert, now, false
	case len(alert.Group) > 0:
		b.group = nil
	case firing:
		b.firing[alert.Subject] = &entry{alert, now}
		b.joined = b.joined || alert.Held == alertadmin.Grouped
		if alert.Held == "" && now.Sub(alert.Since) < pagingSpan {
			b.pages[page{alert.Subject, alert.Since}] = struct{}{}
		}
	default:
		delete(b.firing, alert.Subject)
	}
}

// changes lists what should be published now.
func (b *book) changes(r round) []alertadmin.Alert {
	if r.steady < 0 && r.byLatest() {
		return nil // A replayed "down" may be followed by its "up", whereas a replayed count only grows.
	}
	changes := b.groupChange(r)
	var over []string
	if r.detector != nil {
		over = r.detector.over(r.now)
	}
	room, vacancies := b.roomToPage(r.now), maxFiring-len(b.firing)
	for _, subject := range over {
		known := b.firing[subject]
		alert := alertadmin.Alert{Name: r.name, Status: alertadmin.Firing, Severity: r.severity, Subject: subject, Since: r.now}
		if known != nil {
			known.lastOver, alert = r.now, known.Alert
		} else if vacancies--; vacancies < 0 {
			continue
		}
		if len(changes) >= maxChanges || (known != nil && known.Held != alertadmin.Silenced) {
			continue
		}
		switch silenced := !r.silences.until(r.name, subject, r.now).IsZero(); {
		case silenced && known != nil:
			continue
		case silenced:
			alert.Held = alertadmin.Silenced
		case room > 0 || r.name == alertadmin.Test:
			alert.Held = ""
			room--
		default:
			alert.Held = alertadmin.Grouped
		}
		r.detector.describe(&alert, r.now)
		changes = append(changes, alert)
	}
	return append(changes, b.resolutions(r, over)...)
}

func (b *book) roomToPage(now time.Time) int {
	maps.DeleteFunc(b.pages, func(p page, _ struct{}) bool { return now.Sub(p.since) >= pagingSpan })
	open := 0
	for _, e := range b.firing {
		if e.Held == "" {
			open++
		}
	}
	return maxPaged - max(open, len(b.pages))
}

func (b *book) resolutions(r round, over []string) (resolved []alertadmin.Alert) {
	if len(b.firing) == 0 {
		return nil
	}
	slices.Sort(over)
	for subject, e := range b.firing {
		if _, still := slices.BinarySearch(over, subject); still || len(resolved) == maxChanges {
			continue
		}
		if r.detector == nil || (r.steady >= 0 && r.detector.cleared(r.now.Sub(e.lastOver), r.steady)) {
			resolved = append(resolved, resolve(e.Alert, r.now))
		}
	}
	return resolved
}

func resolve(alert alertadmin.Alert, now time.Time) alertadmin.Alert {
	alert.Status, alert.Until = alertadmin.Resolved, now
	alert.Summary = resolvedSummary(&alert)
	return alert
}

func (b *book) groupChange(r round) []alertadmin.Alert {
	var members []*entry
	for _, e := range b.firing {
		if e.Held == alertadmin.Grouped {
			members = append(members, e)
		}
	}
	switch {
	case len(members) == 0 && b.group != nil:
		return []alertadmin.Alert{resolve(*b.group, r.now)}
	case len(members) == 0 || !r.silences.until(r.name, groupSubject, r.now).IsZero():
		return nil
	case b.group != nil && (!b.joined || r.now.Sub(b.announced) < regroupAfter):
		return nil
	}
	slices.SortFunc(members, func(a, b *entry) int { return b.Since.Compare(a.Since) })
	group := alertadmin.Alert{Name: r.name, Status: alertadmin.Firing, Severity: members[0].Severity, Subject: groupSubject, Since: r.now}
	if b.group != nil {
		group.Severity, group.Since = b.group.Severity, b.group.Since
	}
	for _, member := range members[:min(len(members), maxGroupList)] {
		group.Group = append(group.Group, shown(member.Subject))
	}
	group.Count = int64(len(members))
	group.Summary = groupSummary(&group)
	return []alertadmin.Alert{group}
}
