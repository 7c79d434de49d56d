package limiter

import (
	"fmt"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
)

// announcePolicies puts the policy in force in the heartbeats, and publishes an event for each reload. Each replica
// reads its own file, so each says for itself which policy it has, by the digest that `weir status` shows.
func announcePolicies(source *policy.Source, publisher *events.Publisher, heart *role.Heart) {
	heart.SetPolicy(admin.DigestOf(source.Current().Document()))
	source.OnReload(func(reloaded *policy.Policy) {
		event := events.OperatorAct("policy.reload", "", "")
		digest := admin.DigestOf(reloaded.Document())
		heart.SetPolicy(digest)
		event.Detail = fmt.Sprintf("policy %s on %s", digest, heart.Replica())
		publisher.Emit(event)
	})
}
