package limiter

import (
	"fmt"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// auditReloads publishes an event for each policy that this replica reloads. Each replica reads its
// own file, so each says for itself which policy it has, by the digest that `weir status` shows.
func auditReloads(source *policy.Source, publisher *events.Publisher, replica string) {
	source.OnReload(func(reloaded *policy.Policy) {
		event := events.OperatorAct("policy.reload", "", "")
		event.Detail = fmt.Sprintf("policy %s on %s", admin.DigestOf(reloaded.Document()), replica)
		publisher.Emit(event)
	})
}
