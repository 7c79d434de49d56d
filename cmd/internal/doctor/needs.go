package doctor

import (
	"slices"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/subjects"
)

// needs lists subjects that a role uses. For a family of subjects, one stands for all.
type needs struct{ subscribe, publish []string }

// list splits subjects at white space. One that does not begin with $ is under Weir's prefix.
func list(text string) (all []string) {
	for subject := range strings.FieldsSeq(text) {
		if !strings.HasPrefix(subject, "$") {
			subject = subjects.Prefix + subject
		}
		all = append(all, subject)
	}
	return all
}

// essential is what each role cannot do its job without, besides opening its streams and answering its
// lines of the admin table. Tests hold these lists to docker/nats.conf.
var essential = map[string]needs{
	"limiter": {
		subscribe: list(`check peek usage batch settle lease.acquire lease.renew lease.release internal.charge internal.void
			internal.peer.changes.replica internal.peer.reset.replica internal.peer.keys.replica`),
		publish: list(`event.hit event.admin internal.peer.changes.replica $KV.weir_alerts.v1.roster
			internal.keys $JS.API.STREAM.MSG.GET.WEIR_KEYS $JS.API.CONSUMER.CREATE.WEIR_KEYS.name $JS.API.CONSUMER.MSG.NEXT.WEIR_KEYS.name
			 $KV.weir_overrides.key $JS.API.CONSUMER.CREATE.KV_weir_overrides.name.filter`),
	},
	"broadcast": {
		subscribe: list(`broadcast`),
		publish: list(`peek internal.charge internal.void notify.tenant.user $JS.API.CONSUMER.CREATE.WEIR_BROADCASTS.name
			$JS.API.STREAM.INFO.WEIR_BROADCASTS_RENUMBERING $JS.API.STREAM.MSG.GET.WEIR_NOTIFICATIONS`),
	},
	"outbound": {
		subscribe: list(`webhook.send webhook.status webhook.cancel internal.peer.changes.replica`),
		publish: list(`internal.webhook.pending.queue.tenant event.webhook $JS.API.STREAM.NAMES $JS.API.STREAM.MSG.GET.WEIR_WEBHOOK_RETRIES
			$JS.API.STREAM.DELETE.WEIR_WEBHOOK_RETRIES
			$JS.API.CONSUMER.CREATE.KV_weir_overrides.name.filter`),
	},
	"audit": {
		publish: list(`$JS.API.CONSUMER.CREATE.WEIR_EVENTS.name`),
	},
	"alerts": {
		publish: list(`$KV.weir_alerts.key $JS.API.CONSUMER.CREATE.WEIR_EVENTS.name $JS.API.CONSUMER.CREATE.WEIR_ALERTS.name`),
	},
	"gateway": {
		publish: list(`check peek batch lease.acquire lease.renew lease.release`),
	},
}

// forMetering is essential once a rule has `meter`.
var forMetering = map[string]needs{
	"limiter": {publish: list(`internal.usage.journal internal.usage.counters`)},
	"usage":   {subscribe: list(`internal.usage.counters`), publish: list(`admin.key.list $JS.API.STREAM.MSG.GET.WEIR_USAGE`)},
}

// optional is what a deployment may withhold on purpose: a lone gateway that is only a proxy needs none of this.
var optional = map[string]needs{
	"gateway": {publish: list(`settle usage broadcast webhook.send webhook.status webhook.cancel`)},
}

// forRounds lets the replicas of a proxy hand each other the MCP calls that wait for input.
var forRounds = needs{subscribe: list(`internal.round.call`), publish: list(`internal.round.call`)}

func (n *needs) add(more needs) {
	n.subscribe, n.publish = append(n.subscribe, more.subscribe...), append(n.publish, more.publish...)
}

// needsOf returns what the roles cannot do without, and what else they can use.
func (n NATS) needsOf(opened []streams.Known) (must, may needs) {
	roles, metering := n.Roles, n.Budget.Policy().Meters()
	may.subscribe = role.DiscoverySubjects("replica")
	if n.Proxy && slices.Contains(roles, "gateway") {
		may.add(forRounds)
	}
	for _, request := range admin.Table() {
		if slices.ContainsFunc(request.Roles, func(name string) bool { return slices.Contains(roles, name) }) {
			must.subscribe = append(must.subscribe, request.Subject)
		}
		if n.AdminAPI && !request.InParts && slices.Contains(roles, "gateway") {
			must.publish = append(must.publish, request.Subject)
		}
	}
	for _, role := range roles {
		must.add(essential[role])
		may.add(optional[role])
		if metering {
			must.add(forMetering[role])
		}
	}
	for _, stream := range opened {
		opening := needs{publish: []string{streamAPI("INFO", stream.Name), streamAPI("CREATE", stream.Name)}}
		if stream.Optional {
			may.add(opening)
		} else {
			must.add(opening)
		}
	}
	for _, subjects := range []*[]string{&must.subscribe, &must.publish, &may.subscribe, &may.publish} {
		*subjects = slices.Compact(slices.Sorted(slices.Values(*subjects)))
	}
	return must, may
}
