package recording

import (
	"encoding/json"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// recordedCheck can say that its cost is 0, which a [subjects.Check] cannot.
type recordedCheck struct {
	subjects.Check
	Cost *int64 `json:"cost,omitempty"`
}

type recordedSettlement struct {
	Check recordedCheck    `json:"check"`
	Cost  int64            `json:"cost"`
	Units map[string]int64 `json:"units,omitempty"`
}

// line writes a call as a [admin.RecordedCall].
func (r *Recordings) line(c call, text []byte) ([]byte, error) {
	settlement, err := parse(c.kind, text)
	if err != nil {
		return nil, err
	}
	request := settlement.Reserved
	r.engine.Identify(r.engine.Policy(), request) // A simulation does not know the issued keys.
	line := admin.RecordedCall{Time: c.time.UTC().Truncate(time.Microsecond), TenantTier: r.operatorsTier(request.Tenant, c.time), Turn: c.turn}
	if c.kind == store.Check {
		line.Check, err = json.Marshal(withoutSecrets(request))
	} else {
		line.Settle, err = json.Marshal(recordedSettlement{withoutSecrets(request), settlement.Real.Cost, settlement.Given})
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(line)
}

// parse reads any call as a settlement. That of a void has real amounts of zero, and that of a check has none.
func parse(kind store.Kind, text []byte) (check.Settlement, error) {
	if kind == store.Settle {
		return check.ParseSettlementInAnyForm(text)
	}
	request, err := check.ParseAnyForm(text)
	if err != nil || kind == store.Check {
		return check.Settlement{Reserved: request}, err
	}
	refunded := &check.Request{Check: subjects.Check{Units: map[string]int64{}}}
	for unit := range request.Units {
		refunded.Units[unit] = 0
	}
	return check.Settlement{Reserved: request, Real: refunded, Given: refunded.Units}, nil
}

func withoutSecrets(request *check.Request) recordedCheck {
	recorded := recordedCheck{Check: request.Check}
	for _, id := range [...]*string{&recorded.Token, &recorded.APIKey} {
		if *id != "" {
			*id = check.Fingerprint(*id)
		}
	}
	if request.Addr.IsValid() {
		recorded.IP = request.Addr.String() // A policy's networks may be narrower than the /64 that is counted.
	}
	if request.Cost != 1 {
		recorded.Cost = &request.Cost
	}
	recorded.Headers, recorded.Detail, recorded.Pace = false, false, false // They change only the reply.
	return recorded
}

// operatorsTier returns the tenant's tier if a simulation could not learn it from the policy.
func (r *Recordings) operatorsTier(tenant string, at time.Time) string {
	if tenant == "" {
		return ""
	}
	p := r.engine.Policy()
	if tier := r.engine.Overrides.Tier(p, tenant, at); tier != p.Tenants[tenant].Tier {
		return tier
	}
	return ""
}
