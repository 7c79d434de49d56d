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

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/subjects"
)

const (
	silencesKey = "v1.silences"
	// maxSubjectBytes is a caller's value after the kind of principal.
	maxSubjectBytes = check.MaxValueBytes + len("api_key:")
)

var silenceable = []string{
	alertadmin.TokenHits, alertadmin.TenantBudget, alertadmin.AnonymousIPHits, alertadmin.SubnetSurge,
	alertadmin.StoreDown, alertadmin.WebhookBacklog, alertadmin.DeadLetters,
}

// silences is replaced, never changed, so a round may keep reading one.
type silences []alertadmin.Silence

// until is when the last silence that covers a subject ends, or zero if none does.
func (s silences) until(name, subject string, now time.Time) (until time.Time) {
	for _, silence := range s {
		if silence.Alert == name && (silence.Subject == "" || silence.Subject == subject) && silence.Until.After(now) && silence.Until.After(until) {
			until = silence.Until
		}
	}
	return until
}

func (s silences) inForce(now time.Time) silences {
	return slices.DeleteFunc(append(silences{}, s...), func(silence alertadmin.Silence) bool { return !silence.Until.After(now) })
}

func (s silences) find(wanted alertadmin.Silence) int {
	return slices.IndexFunc(s, func(other alertadmin.Silence) bool {
		return other.Alert == wanted.Alert && other.Subject == wanted.Subject
	})
}

func badRequest(format string, args ...any) error {
	return rpc.Errorf(subjects.BadRequest, format, args...)
}

// aim reads what a request is about, and writes its subject the way that the alert does.
func aim(request alertadmin.SilenceRequest) (alertadmin.Silence, error) {
	silence := alertadmin.Silence{Alert: check.Keyword(request.Alert), Subject: request.Subject, By: request.By}
	switch {
	case !slices.Contains(silenceable, silence.Alert):
		return silence, badRequest("alert: none is named %.64q%s", request.Alert, suggest.Hint(silence.Alert, silenceable))
	case len(silence.Subject) > maxSubjectBytes || len(silence.By) > check.MaxIDBytes:
		return silence, rpc.Errorf(subjects.TooLarge, "subject is up to %d bytes, and by up to %d", maxSubjectBytes, check.MaxIDBytes)
	case silence.Subject == "" || silence.Subject == groupSubject:
		return silence, nil
	}
	var err error
	silence.Subject, err = canonical(silence.Alert, silence.Subject)
	return silence, err
}

func canonical(name, subject string) (string, error) {
	switch name {
	case alertadmin.StoreDown:
		if check.Name(subject) != storeSubject {
			return "", badRequest("subject: that of %s is always %s", name, storeSubject)
		}
		return storeSubject, nil
	case alertadmin.TokenHits:
		kind, id, _ := strings.Cut(subject, ":")
		if kind = check.Name(kind); kind == check.Token || kind == check.APIKey {
			id = check.Name(id)
		} else if kind != check.User {
			id = ""
		}
		if id == "" || (kind != check.User && len(id) != check.FingerprintLength) {
			return "", badRequest("subject: must be user:ID, token:FINGERPRINT or api_key:FINGERPRINT, as `weir alerts` shows it")
		}
		return kind + ":" + id, nil
	case alertadmin.AnonymousIPHits, alertadmin.SubnetSurge:
		return canonicalNetwork(name, subject)
	}
	return subject, nil
}

func canonicalNetwork(name, subject string) (string, error) {
	network, err := check.ParseNetwork(subject)
	if err != nil {
		return "", badRequest("subject: %v", err)
	}
	watched := check.Subnet(network.Addr())
	if name == alertadmin.AnonymousIPHits {
		watched, _ = check.ParseNetwork(network.Addr().String()) // An address always parses.
	}
	switch {
	case network.Bits() < watched.Bits():
		return "", badRequest("subject: %s is wider than the /%d that %s fires for", network, watched.Bits(), name)
	case watched.IsSingleIP():
		return watched.Addr().String(), nil
	}
	return watched.String(), nil
}

func (l *leader) silence(ctx context.Context, request alertadmin.SilenceRequest) (alertadmin.Silence, error) {
	silence, err := aim(request)
	if err != nil {
		return silence, err
	}
	length, err := policy.ParseDuration(request.For)
	if err != nil || length == 0 {
		return silence, badRequest("for: %.64q is not a length of time such as 30m or 2h, up to 366 days", request.For)
	}
	silence.Until = l.now().Add(length)
	act := events.Event{Act: "alerts.silence", Detail: silence.Alert + " for " + span(length), By: request.By}
	return silence, l.changeSilences(ctx, act, func(all silences) (silences, error) {
		if at := all.find(silence); at >= 0 {
			all = slices.Delete(all, at, at+1)
		}
		if silence.Subject != "" && len(all) >= alertadmin.MaxSilences {
			return nil, rpc.Errorf(subjects.TooLarge, "there are %d silences already; silence a whole alert instead", len(all))
		}
		return append(all, silence), nil
	})
}

func (l *leader) unsilence(ctx context.Context, request alertadmin.SilenceRequest) (alertadmin.Silence, error) {
	silence, err := aim(request)
	if err != nil {
		return silence, err
	}
	act := events.Event{Act: "alerts.unsilence", Detail: silence.Alert, By: request.By}
	err = l.changeSilences(ctx, act, func(all silences) (silences, error) {
		at := all.find(silence)
		if at < 0 {
			return nil, rpc.Errorf(subjects.UnknownID, "there is no such silence; `weir alerts` lists them")
		}
		silence = all[at]
		return slices.Delete(all, at, at+1), nil
	})
	return silence, err
}

// changeSilences stores a change, puts it in force and audits it. The act leaves out the subject,
// which may be an address.
func (l *leader) changeSilences(ctx context.Context, act events.Event, change func(silences) (silences, error)) error {
	l.silencing.Lock()
	defer l.silencing.Unlock()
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
	bucket, err := openBucket(ctx, l.JS, l.Replicas)
	if err != nil {
		return err
	}
	if _, err := bucket.Put(ctx, silencesKey, data); err != nil {
		return err
	}
	l.mu.Lock()
	l.silences = changed
	l.mu.Unlock()
	act.Type = events.Admin
	l.acts.Emit(act)
	return nil
}

func (l *leader) loadSilences(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	bucket, err := openBucket(ctx, l.JS, l.Replicas)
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
