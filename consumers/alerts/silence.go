package alerts

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/subjects"
)

const (
	silencesKey = "v1.silences"
	// maxSubjectBytes has room for the longest subject, which is a principal: its kind and then its id.
	maxSubjectBytes = check.MaxValueBytes + len("api_key:")
)

// silenceable lists the alerts that can be silenced, which is all but the test page.
var silenceable = []string{
	admin.TokenHits, admin.TenantBudget, admin.AnonymousIPHits, admin.SubnetSurge,
	admin.StoreDown, admin.WebhookBacklog, admin.DeadLettersAlert,
	admin.ReplicaSilent, admin.RoleFailing, admin.CapacityFull, admin.TargetFailing,
}

// silences is the list of all silences, as it is stored under silencesKey. A change makes a new list,
// so whoever has the old one may go on reading it.
type silences []admin.Silence

// until returns when the last silence that covers an alert's subject ends, or the zero time if none covers it.
func (s silences) until(name, subject string, now time.Time) (until time.Time) {
	for _, silence := range s {
		covers := silence.Alert == name && (silence.Subject == "" || silence.Subject == subject)
		if covers && silence.Until.After(now) && silence.Until.After(until) {
			until = silence.Until
		}
	}
	return until
}

// inForce returns a new list, never nil, of the silences that have not ended.
func (s silences) inForce(now time.Time) silences {
	return slices.DeleteFunc(append(silences{}, s...), func(silence admin.Silence) bool { return !silence.Until.After(now) })
}

// find returns the index of the silence with the same alert and subject, or -1.
func (s silences) find(wanted admin.Silence) int {
	return slices.IndexFunc(s, func(other admin.Silence) bool {
		return other.Alert == wanted.Alert && other.Subject == wanted.Subject
	})
}

// parseSilence checks which alert and subject a request names. The silence that it returns has no end yet.
func parseSilence(request admin.SilenceRequest) (admin.Silence, error) {
	silence := admin.Silence{Alert: check.Keyword(request.Alert), Subject: request.Subject, By: request.By, Reason: request.Reason}
	switch {
	case !slices.Contains(silenceable, silence.Alert):
		return silence, rpc.BadRequest("alert: none is named %.64q%s", request.Alert, suggest.Hint(silence.Alert, silenceable))
	case len(silence.Subject) > maxSubjectBytes:
		return silence, rpc.Errorf(subjects.TooLarge, "subject is up to %d bytes", maxSubjectBytes)
	case silence.Subject == "" || silence.Subject == groupSubject:
		return silence, nil
	}
	var err error
	silence.Subject, err = canonicalSubject(silence.Alert, silence.Subject)
	return silence, err
}

// canonicalSubject rewrites a subject that an operator typed into the form in which the alert has it,
// or says why the alert can never have it.
func canonicalSubject(name, subject string) (string, error) {
	switch name {
	case admin.StoreDown:
		if check.Name(subject) != storeSubject {
			return "", rpc.BadRequest("subject: that of %s is always %s", name, storeSubject)
		}
		return storeSubject, nil
	case admin.TokenHits:
		kind, id, _ := strings.Cut(subject, ":")
		kind, fingerprint := check.Name(kind), check.Name(id)
		if kind == check.User && id != "" {
			return kind + ":" + id, nil
		}
		if (kind == check.Token || kind == check.APIKey) && len(fingerprint) == check.FingerprintLength {
			return kind + ":" + fingerprint, nil
		}
		return "", rpc.BadRequest("subject: must be user:ID, token:FINGERPRINT or api_key:FINGERPRINT, as `weir alerts` shows it")
	case admin.AnonymousIPHits, admin.SubnetSurge:
		return canonicalNetwork(name, subject)
	}
	return subject, nil
}

// canonicalNetwork widens an address or a network to the one that the alert fires for: a /24 or /48
// for subnet_surge, and an IPv4 address or a /64 for anonymous_ip_hits.
func canonicalNetwork(name, subject string) (string, error) {
	network, err := check.ParseNetwork(subject)
	if err != nil {
		return "", rpc.BadRequest("subject: %v", err)
	}
	watched := check.Subnet(network.Addr())
	if name == admin.AnonymousIPHits {
		watched, _ = check.ParseNetwork(network.Addr().String()) // An address always parses.
	}
	switch {
	case network.Bits() < watched.Bits():
		return "", rpc.BadRequest("subject: %s is wider than the /%d that %s fires for", network, watched.Bits(), name)
	case watched.IsSingleIP():
		return watched.Addr().String(), nil
	}
	return watched.String(), nil
}

func (l *leader) silence(ctx context.Context, request admin.SilenceRequest) (admin.Silence, error) {
	silence, err := parseSilence(request)
	if err != nil {
		return silence, err
	}
	length, err := policy.ParseDuration(request.For)
	if err != nil || length == 0 {
		return silence, rpc.BadRequest("for: %.64q is not a length of time such as 30m or 2h, up to 366 days", request.For)
	}
	silence.Until = l.now().Add(length)
	audit := silenceEvent("alerts.silence", silence)
	audit.Detail += " for " + duration(length)
	return silence, l.changeSilences(ctx, audit, func(all silences) (silences, error) {
		if at := all.find(silence); at >= 0 {
			all = slices.Delete(all, at, at+1)
		}
		if silence.Subject != "" && len(all) >= admin.MaxSilences {
			return nil, rpc.Errorf(subjects.TooLarge, "there are %d silences already; silence a whole alert instead", len(all))
		}
		return append(all, silence), nil
	})
}

func (l *leader) unsilence(ctx context.Context, request admin.SilenceRequest) (admin.Silence, error) {
	silence, err := parseSilence(request)
	if err != nil {
		return silence, err
	}
	audit := silenceEvent("alerts.unsilence", silence)
	err = l.changeSilences(ctx, audit, func(all silences) (silences, error) {
		at := all.find(silence)
		if at < 0 {
			return nil, rpc.Errorf(subjects.UnknownID, "there is no such silence; `weir alerts` lists them")
		}
		silence = all[at]
		return slices.Delete(all, at, at+1), nil
	})
	return silence, err
}

// silenceEvent returns the audit event for a request. The subject goes in the field that the audit
// log is searched by, and an address is named only by its fingerprint.
func silenceEvent(act string, asked admin.Silence) events.Event {
	event := events.OperatorAct(act, asked.By, asked.Reason)
	event.Detail = asked.Alert
	switch name := asked.Alert; {
	case asked.Subject == "":
	case asked.Subject == groupSubject:
		event.Detail += " " + groupSubject
	case name == admin.TokenHits:
		event.Principal = asked.Subject
	case name == admin.AnonymousIPHits || name == admin.SubnetSurge:
		event.AddressFingerprint = events.AddressFingerprint(asked.Subject)
	case name == admin.TenantBudget || name == admin.DeadLettersAlert:
		event.Tenant = asked.Subject
	default:
		event.Detail += " " + asked.Subject
	}
	return event
}

// changeSilences stores a change to the silences, puts it in force, and publishes its audit event.
func (l *leader) changeSilences(ctx context.Context, audit events.Event, change func(silences) (silences, error)) error {
	l.storingSilences.Lock()
	defer l.storingSilences.Unlock()
	l.mu.Lock()
	changed, err := change(l.silences.inForce(l.now()))
	l.mu.Unlock()
	if err != nil {
		return err
	}
	data, err := json.Marshal(changed)
	if err != nil {
		return err
	}
	bucket, err := roster.OpenBucket(ctx, l.JS, l.Replicas)
	if err != nil {
		return err
	}
	if _, err := bucket.Put(ctx, silencesKey, data); err != nil {
		return err
	}
	l.mu.Lock()
	l.silences = changed
	l.mu.Unlock()
	l.auditEvents.Emit(audit)
	return nil
}

func (l *leader) loadSilences(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	bucket, err := roster.OpenBucket(ctx, l.JS, l.Replicas)
	if err != nil {
		return err
	}
	entry, err := bucket.Get(ctx, silencesKey)
	if errors.Is(err, jetstream.ErrKeyNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := json.Unmarshal(entry.Value(), &l.silences); err != nil {
		l.Logger.Error("the stored silences are damaged, and are ignored", zap.Error(err))
	}
	return nil
}
