package doctor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/streams"
)

// NATSServer is the check of the connection itself.
const NATSServer Topic = "NATS"

const (
	natsStorage Topic = "NATS storage"
	natsClock   Topic = "NATS clock"

	usualMaxPayload = 1 << 20
)

// NATS describes how a process would use an outside NATS.
type NATS struct {
	URL      string
	Access   broker.Access
	Roles    []string
	Replicas int
	// Connections is how many the process has yet to open. It is 0 for one that is running.
	Connections int
	// SecretsKeys is --secrets-key, which only the outbound role uses.
	SecretsKeys []string
	// AdminAPI says that --admin-token is set, so that a gateway sends operators' requests.
	AdminAPI bool
	// Proxy says that --proxy is set.
	Proxy bool
	// Layout says where in Redis the process would count. It is empty if it would not.
	Layout string
	// Budget has the policy, even if it has no Bytes.
	Budget streams.Budget
	// JudgeVersion, if set, says what the roles make of the server's version.
	JudgeVersion func(version string, inCluster bool) []Finding
}

// Check takes several seconds, most of them spent waiting for the server's pings.
func (n NATS) Check(ctx context.Context) []Finding {
	probe, err := newProbe(n.URL, n.Access)
	if isFull(err) {
		return []Finding{n.judgeConnections(0)}
	} else if err != nil {
		return []Finding{NATSServer.Failure("%v", err).MendBy("check --nats and the credentials")}
	}
	defer probe.nc.Close()
	findings := append(n.judgeServer(probe.nc), n.checkConnections()...)
	pings := make(chan Finding, 1)
	waiting, cancel := context.WithTimeout(ctx, pingWait)
	defer cancel()
	go func() { pings <- checkPings(waiting, n.URL, n.Access) }()

	wanted := slices.DeleteFunc(streams.Catalog(n.Budget.Policy()), func(stream streams.Known) bool {
		return !slices.ContainsFunc(stream.Roles, func(role string) bool { return slices.Contains(n.Roles, role) })
	})
	findings = append(findings, n.checkPermissions(ctx, probe, wanted)...)
	if len(wanted) > 0 {
		findings = append(findings, n.checkJetStream(ctx, probe, wanted)...)
	}
	if slices.Contains(n.Roles, "outbound") {
		findings = append(findings, n.checkSecretsKey(ctx, probe))
	}
	if n.Layout != "" {
		findings = append(findings, n.checkLayouts(ctx, admin.Over(probe.nc))...)
	}
	return append(findings, <-pings)
}

func (n NATS) judgeServer(nc *nats.Conn) (findings []Finding) {
	inCluster := nc.ConnectedClusterName() != ""
	if n.JudgeVersion != nil {
		findings = n.JudgeVersion(nc.ConnectedServerVersion(), inCluster)
	}
	if n.Replicas > 1 && !inCluster {
		findings = append(findings, NATSServer.Failure("is one server, and cannot keep %d copies of a stream", n.Replicas).
			MendBy("set --replicas 1, or use a cluster"))
	}
	if nc.MaxPayload() < usualMaxPayload {
		findings = append(findings, NATSServer.Warning("max_payload is %s, so large batches, webhooks and events would be refused", size(nc.MaxPayload())).
			MendBy("set max_payload: 1MB"))
	}
	return findings
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// checkJetStream looks at the streams that exist, and at the room for those that do not.
func (n NATS) checkJetStream(ctx context.Context, probe *probe, wanted []streams.Known) []Finding {
	existing, unread := map[string]int64{}, 0
	var missing []streams.Known
	clock := natsClock.NotChecked("NATS tells its time only with a stream's state, from version 2.10")
	for _, stream := range wanted {
		asked := time.Now()
		info, err := probe.streamInfo(ctx, stream.Name)
		switch {
		case streams.IsAbsent(err) && n.Access.Domain != "":
			return []Finding{natsStorage.Failure("no JetStream answers this account in the domain %q, so the roles cannot start", n.Access.Domain).
				MendBy("check --nats-domain, and the leaf node's link to its hub")}
		case streams.IsAbsent(err):
			return []Finding{natsStorage.Failure("JetStream is off for this account, or is in another domain, so the roles cannot start").
				MendBy("enable jetstream on the server and for the account or, on a leaf node, give the hub's domain as --nats-domain")}
		case errors.Is(err, jetstream.ErrStreamNotFound):
			missing = append(missing, stream)
		case errors.Is(err, nats.ErrPermissionViolation):
			unread++
		case err != nil:
			return []Finding{natsStorage.Failure("JetStream does not answer about %s: %v", stream.Name, err).MendBy("see the NATS server's log")}
		default:
			existing[stream.Name] = max(0, info.Config.MaxBytes)
			if !info.TimeStamp.IsZero() {
				clock = compareClock(natsClock, info.TimeStamp, asked, time.Now(), "leases and the ages of messages would be misjudged")
			}
		}
	}
	if unread == len(wanted) {
		return []Finding{natsStorage.NotChecked("this user may not look at the streams"), clock}
	}
	account := probe.account(ctx, n.Replicas)
	return append(n.judgeLimits(account, existing, missing), n.judgeStorage(account, existing, missing), clock)
}

func (n NATS) judgeStorage(account jetstream.Tier, existing map[string]int64, missing []streams.Known) Finding {
	var reserved, needed, optional int64
	for _, bytes := range existing {
		reserved += bytes
	}
	for _, stream := range missing {
		if stream.Optional {
			optional += n.Budget.SizeOf(stream, existing)
		} else {
			needed += n.Budget.SizeOf(stream, existing)
		}
	}
	const mend = "raise the limit, or set a smaller --storage"
	free, isKnown := account.Limits.MaxStore-int64(account.ReservedStore), account.Limits.MaxStore > 0
	switch {
	case isKnown && needed > free:
		return natsStorage.Failure("the missing streams need %s and the account has %s free, so their roles cannot start", size(needed), size(free)).MendBy(mend)
	case isKnown && needed+optional > free:
		return natsStorage.Warning("the missing streams need %s and the account has %s free, so optional ones such as the webhook history would be left out",
			size(needed+optional), size(free)).MendBy(mend)
	case n.Budget.Bytes > 0 && reserved > n.Budget.Bytes:
		return natsStorage.Warning("the streams that exist reserve %s, which is more than --storage", size(reserved)).
			MendBy("shrink them with nats stream edit --max-bytes, or raise --storage")
	case needed == 0:
		return natsStorage.OK("the streams exist, and reserve %s", size(reserved))
	case isKnown:
		return natsStorage.OK("the missing streams need %s, and the account has %s free", size(needed+optional), size(free))
	}
	return natsStorage.NotChecked("the missing streams need %s, and NATS does not show this user a limit", size(needed+optional)).
		MendBy("make sure that max_file_store leaves that much, or set --storage")
}
