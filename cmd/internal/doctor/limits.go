package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
)

const (
	natsConnections Topic = "NATS connections"
	natsLimits      Topic = "NATS account"
)

// eventReaders is how many consumers each role keeps on the event stream, which has the most.
var eventReaders = map[string]int{"audit": 1, "alerts": 2}

// isFull says whether a connection was refused by the max_connections of the server or of the account.
// The client passes on only the server's words.
func isFull(err error) bool {
	return err != nil && strings.Contains(strings.ToLower(err.Error()), "connections exceeded")
}

// checkConnections opens as many as the process would, since NATS tells nobody the limit. The probe's is the first.
func (n NATS) checkConnections() []Finding {
	for opened := 1; opened < n.Connections; opened++ {
		nc, err := dialOnce(n.URL, n.Access)
		if isFull(err) {
			return []Finding{n.judgeConnections(opened)}
		} else if err != nil {
			return []Finding{natsConnections.NotChecked("a further connection failed: %v", err)}
		}
		defer nc.Close() // They must all be open at once.
	}
	return nil
}

func (n NATS) judgeConnections(room int) Finding {
	if n.Connections == 0 {
		return natsConnections.Warning("there is no room for another, so commands and callers would be refused").MendBy("raise max_connections")
	}
	return natsConnections.Failure("there is room for %d more, and this process needs %d, so it cannot start", room, n.Connections).
		MendBy("raise max_connections of the account or the server")
}

// account returns the limits and the use of the account, for one copy of each stream. It has no limits if
// they cannot be read. NATS shows an account its own limits, but not those of the server.
func (p *probe) account(ctx context.Context, replicas int) jetstream.Tier {
	var account jetstream.AccountInfo
	if p.ask(ctx, "$JS.API.INFO", &account) != nil {
		return jetstream.Tier{}
	}
	if tier, tiered := account.Tiers[fmt.Sprint("R", replicas)]; tiered {
		return tier
	}
	account.Limits.MaxStore /= int64(replicas) // Without tiers, every copy counts against the one limit.
	return account.Tier
}

// judgeLimits reports each limit of the account, other than its storage, that would keep a role from working.
func (n NATS) judgeLimits(account jetstream.Tier, existing map[string]int64, missing []streams.Known) (findings []Finding) {
	limits := account.Limits
	required := slices.DeleteFunc(slices.Clone(missing), func(stream streams.Known) bool { return stream.Optional })
	if all := account.Streams + len(missing); limits.MaxStreams > 0 && len(missing) > 0 && all > limits.MaxStreams {
		report, effect := natsLimits.Warning, "a feature or a role would be left without its own"
		if account.Streams+len(required) > limits.MaxStreams {
			report, effect = natsLimits.Failure, "they cannot start"
		}
		findings = append(findings, report("max_streams is %d, %d exist and the roles need %d more, so %s", limits.MaxStreams, account.Streams, len(missing), effect).
			MendBy("raise max_streams to %d", all))
	}
	for _, stream := range missing {
		if bytes := n.Budget.SizeOf(stream, existing); limits.StoreMaxStreamBytes > 0 && bytes > limits.StoreMaxStreamBytes {
			findings = append(findings, natsLimits.Failure("a stream may reserve at most %s, and %s needs %s", size(limits.StoreMaxStreamBytes), stream.Name, size(bytes)).
				MendBy("raise disk_max_stream_bytes, or set a smaller --storage"))
		}
	}
	readers := 0
	for _, role := range n.Roles {
		readers += eventReaders[role]
	}
	if limits.MaxConsumers > 0 && readers > limits.MaxConsumers {
		findings = append(findings, natsLimits.Failure("max_consumers is %d, and the roles need %d on %s", limits.MaxConsumers, readers, streams.Events.Name).
			MendBy("raise max_consumers"))
	}
	return findings
}
