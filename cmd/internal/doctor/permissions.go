package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
)

const (
	natsPermissions Topic = "NATS permissions"

	// userInfoSubject tells a user its own permissions, from NATS 2.10.
	userInfoSubject = "$SYS.REQ.USER.INFO"
	// maxSubjectsShown keeps a finding readable when the user is simply the wrong one.
	maxSubjectsShown = 6
)

// permissions is what a user may do. The zero value allows everything.
type permissions struct {
	Publish   patterns `json:"publish"`
	Subscribe patterns `json:"subscribe"`
}

type patterns struct {
	Allow []string `json:"allow"`
	Deny  []string `json:"deny"`
}

func (p patterns) allows(subject string) bool {
	covers := func(entry string) bool {
		// A pattern for subscriptions may name the only queue group that it applies to.
		pattern, group, hasGroup := strings.Cut(entry, " ")
		return server.SubjectMatchesFilter(subject, pattern) && (!hasGroup || server.SubjectMatchesFilter(rpc.QueueGroup, strings.TrimSpace(group)))
	}
	return (len(p.Allow) == 0 || slices.ContainsFunc(p.Allow, covers)) && !slices.ContainsFunc(p.Deny, covers)
}

// checkPermissions reads the user's permissions if NATS will tell them. Otherwise it tries those
// subjects on which a try has no effect.
func (n NATS) checkPermissions(ctx context.Context, probe *probe, opened []streams.Known) []Finding {
	if inbox := probe.nc.NewInbox() + ".reply"; !probe.maySubscribe(ctx, inbox) {
		return []Finding{natsPermissions.Failure("this user may not subscribe to its own inbox, so it would get no replies").
			MendBy("set --nats-inbox to a prefix that it may subscribe to")}
	}
	var reply struct {
		Data *struct {
			Permissions permissions `json:"permissions"`
		} `json:"data"`
	}
	if probe.ask(ctx, userInfoSubject, &reply) == nil && reply.Data != nil {
		probe.permits = &reply.Data.Permissions
	}

	must, may := n.needsOf(opened)
	const mend = "allow them, as docker/nats.conf does, or leave the role out of --roles"
	var findings []Finding
	if denied := probe.denied(ctx, must); denied != "" {
		findings = append(findings, natsPermissions.Failure("a role cannot work, because this user may not %s", denied).MendBy(mend))
	}
	if denied := probe.denied(ctx, may); denied != "" {
		findings = append(findings, natsPermissions.Warning("a feature is off, because this user may not %s", denied).MendBy(mend))
	}
	if probe.permits == nil {
		return append(findings, natsPermissions.NotChecked("what this user may publish cannot be tried without effect").
			MendBy("let it publish on %s, which needs NATS 2.10", userInfoSubject))
	}
	if len(findings) == 0 {
		return []Finding{natsPermissions.OK("allow what the roles need")}
	}
	return findings
}

// denied describes what the user is known not to be allowed, or returns "".
func (p *probe) denied(ctx context.Context, wanted needs) string {
	subscriptions := slices.DeleteFunc(wanted.subscribe, func(subject string) bool {
		if p.permits != nil {
			return p.permits.Subscribe.allows(subject)
		}
		return p.maySubscribe(ctx, subject)
	})
	publications := slices.DeleteFunc(wanted.publish, func(subject string) bool {
		if p.permits != nil {
			return p.permits.Publish.allows(streams.InDomain(p.domain, subject))
		}
		onlyReads := strings.HasPrefix(subject, streamAPI("INFO", ""))
		return !onlyReads || !errors.Is(p.ask(ctx, subject, new(struct{})), nats.ErrPermissionViolation)
	})
	for i, subject := range publications {
		publications[i] = streams.InDomain(p.domain, subject)
	}
	var parts []string
	if len(subscriptions) > 0 {
		parts = append(parts, "subscribe to "+shorten(subscriptions))
	}
	if len(publications) > 0 {
		parts = append(parts, "publish on "+shorten(publications))
	}
	return strings.Join(parts, ", nor ")
}

func shorten(subjects []string) string {
	if more := len(subjects) - maxSubjectsShown; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(subjects[:maxSubjectsShown], ", "), more)
	}
	return strings.Join(subjects, ", ")
}
