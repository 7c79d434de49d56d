// Package admin is the table of what operators can ask of Weir's roles, with each request's messages.
// The NATS handlers, the calls of the command and the dashboard, the HTTP routes and their OpenAPI, and
// the permissions that `weir doctor` checks all follow from it.
package admin

import (
	"reflect"
	"slices"
	"strings"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/subjects"
)

// The table. A line gives the request's and the reply's types, the subject after "admin.", the role that
// answers, and a sentence.
var (
	SetTier    = change[overrides.Request, overrides.Change]("tier.set", "limiter", "Give a tenant a tier.")
	UnsetTier  = change[overrides.Request, overrides.Change]("tier.unset", "limiter", "Return a tenant to the policy's tier and cycle day.")
	ListTiers  = read[overrides.ListRequest, overrides.Listing]("tier.list", "limiter", "List the tiers that were set.").inPages(addChanges)
	SetLimit   = change[overrides.Request, overrides.Change]("limit.set", "limiter", "Give a tenant a limit of its own.")
	UnsetLimit = change[overrides.Request, overrides.Change]("limit.unset", "limiter", "Return a tenant to the policy's limit.")
	ListLimits = read[overrides.ListRequest, overrides.Listing]("limit.list", "limiter", "List the limits that were set.").inPages(addChanges)
	SetBlock   = change[overrides.Request, overrides.Change]("block.set", "limiter", "Block an address, user, tenant or token.")
	UnsetBlock = change[overrides.Request, overrides.Change]("block.unset", "limiter", "Lift a block.")
	ListBlocks = read[overrides.ListRequest, overrides.Listing]("block.list", "limiter", "List the blocks.").inPages(addChanges)
	Grant      = change[overrides.GrantRequest, overrides.Granted]("grant", "limiter", "Add to a tenant's quota until its period ends.")

	CreateKey = change[CreateKeyRequest, CreatedKey]("key.create", "limiter", "Issue an API key, or register one by its SHA-256.")
	ListKeys  = read[KeysRequest, Keys]("key.list", "limiter", "List the issued keys.").inPages((*Keys).addPage)
	RevokeKey = change[RevokeKeyRequest, Key]("key.revoke", "limiter", "Have a key refused for good.")

	ResetCounters = change[Reset, ResetDone]("reset", "limiter", "Forget what a caller has used.")
	ExplainCheck  = read[Explain, Explained]("explain", "limiter", "Say which rules apply to a check. Nothing is charged.").inPages((*Explained).addPage)
	ShowPolicy    = read[PolicyRequest, PolicyPage]("policy", "limiter", "Show the policy in force.").inPages((*PolicyPage).addPage)
	ShowLimiters  = read[struct{}, LimiterStatus]("status", "limiter", "Show a limiter replica and its store.").fromEveryReplica()
	ListCalls     = read[CallsRequest, Calls]("call.list", "limiter", "Judge what a caller lately asked a limiter. Nothing is charged.").fromEveryReplica()
	RecordCalls   = read[Record, Recorded]("record", "limiter", "Fetch the calls recorded since the last request.").fromEveryReplica().inParts()
	ListCooldowns = read[CooldownsRequest, Cooldowns]("cooldown.list", "limiter", "List the cooldowns in force.").inPages((*Cooldowns).addPage)
	LiftCooldown  = change[LiftRequest, Cooldown]("cooldown.lift", "limiter", "End a cooldown and forget its steps.")

	ListQueues       = read[QueuesRequest, Queues]("webhook.queues", "outbound", "Show the largest backlogs of webhooks.")
	ListDead         = read[DeadRequest, DeadLetters]("webhook.dead", "outbound", "List the webhooks that were given up.").inPages((*DeadLetters).addPage)
	ReplayDead       = change[ReplayRequest, Replayed]("webhook.replay", "outbound", "Put dead letters back in their queues.").inPages((*Replayed).addPage)
	PurgeWebhooks    = change[PurgeRequest, Purged]("webhook.purge", "outbound", "Delete a backlog or dead letters for good.")
	ShowSecret       = change[SecretRequest, Secret]("webhook.secret", "outbound", "Show or rotate a tenant's signing secret.")
	EncryptSecrets   = change[EncryptRequest, Encrypted]("webhook.encrypt", "outbound", "Encrypt the stored secrets under the first key.").inPages((*Encrypted).addPage)
	FindWebhook      = read[FindRequest, Tenants]("webhook.find", "outbound", "List the tenants that have used a webhook's id.")
	ShowWebhook      = read[subjects.WebhookRef, subjects.WebhookStatus]("webhook.status", "outbound", "Show what happened to a webhook.")
	CancelWebhook    = change[ChangeRequest, subjects.Cancelled]("webhook.cancel", "outbound", "Withdraw a webhook that is still to be delivered.")
	RedeliverWebhook = change[RedeliverRequest, Redelivered]("webhook.redeliver", "outbound", "Send a webhook again, to the same URL or another.")

	// Only the alerts leader answers these four, so for a few seconds after it dies nobody does.
	ShowAlerts     = read[struct{}, AlertStatus]("alerts.status", "alerts", "List what is firing, and the silences.")
	SilenceAlert   = change[SilenceRequest, Silence]("alerts.silence", "alerts", "Keep an alert from paging for a time.")
	UnsilenceAlert = change[SilenceRequest, Silence]("alerts.unsilence", "alerts", "End a silence.")
	SendTestPage   = change[TestPageRequest, TestPageResult]("alerts.test", "alerts", "Send a test page to every on-call target.")
	// Every keeper of the roster answers a list, so that a frozen one delays no answer.
	ListReplicas    = read[struct{}, Roster]("alerts.list", "alerts or limiter", "List the replicas of every role.").fromEveryReplica()
	DismissReplicas = change[DismissRequest, Dismissed]("alerts.dismiss", "alerts or limiter", "Forget a process or a role that is gone on purpose.")

	SearchAudit  = read[auditlog.Query, auditlog.Page]("audit.search", "audit", "Search the audit log.").inPages(addRecords)
	ReportUsage  = read[ReportRequest, UsageReport]("usage.report", "usage", "Report what metered rules admitted, to bill from.").inPages((*UsageReport).addPage)
	ShowGateways = read[struct{}, GatewayStatus]("gateway.status", "gateway", "Show a gateway replica.").fromEveryReplica()
)

// Spec is a line of the table, for code that treats all requests alike.
type Spec struct {
	// Name is the subject after its prefix, such as "tier.set".
	Name, Subject string
	// Roles holds the role that answers, or each of those that do.
	Roles    []string
	Sentence string
	In, Out  reflect.Type
	// Changes marks an operator's act. It has the fields By and Reason, and passes the checks of [Guard].
	Changes bool
	// Paged says that a reply's Next, given as the request's After, asks for more.
	Paged bool
	// EveryReplica says that each replica answers, and not just one.
	EveryReplica bool
	// InParts says that one request has many replies, which only NATS can carry.
	InParts bool
}

// Request is a line of the table, with its types.
type Request[In, Out any] struct {
	*Spec
	addPage func(whole *Out, page Out)
}

var table []*Spec

// Table returns every request.
func Table() []*Spec { return slices.Clone(table) }

// read declares a request that changes nothing.
func read[In, Out any](name, roles, sentence string) Request[In, Out] {
	spec := &Spec{
		Name: name, Subject: subjects.AdminPrefix + name, Roles: strings.Split(roles, " or "), Sentence: sentence,
		In: reflect.TypeFor[In](), Out: reflect.TypeFor[Out](),
	}
	table = append(table, spec)
	return Request[In, Out]{Spec: spec}
}

// change declares an operator's act.
func change[In, Out any](name, roles, sentence string) Request[In, Out] {
	r := read[In, Out](name, roles, sentence)
	r.Changes = true
	return r
}

// inPages takes the function that adds a later page to the earlier ones.
func (r Request[In, Out]) inPages(addPage func(whole *Out, page Out)) Request[In, Out] {
	r.Paged, r.addPage = true, addPage
	return r
}

func (r Request[In, Out]) fromEveryReplica() Request[In, Out] {
	r.EveryReplica = true
	return r
}

func (r Request[In, Out]) inParts() Request[In, Out] {
	r.InParts = true
	return r
}

// ChangeRequests is the requests about one kind of live change.
type ChangeRequests struct {
	Set, Unset Request[overrides.Request, overrides.Change]
	List       Request[overrides.ListRequest, overrides.Listing]
}

// ByKind finds the requests about a kind of live change.
var ByKind = map[overrides.Kind]ChangeRequests{
	overrides.Tier:  {SetTier, UnsetTier, ListTiers},
	overrides.Limit: {SetLimit, UnsetLimit, ListLimits},
	overrides.Block: {SetBlock, UnsetBlock, ListBlocks},
}

func addChanges(whole *overrides.Listing, page overrides.Listing) {
	whole.Changes = append(whole.Changes, page.Changes...)
}

func addRecords(whole *auditlog.Page, page auditlog.Page) {
	whole.Records = append(whole.Records, page.Records...)
}
