package pipeline

import (
	"encoding/json"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// planUsage makes the job of a question about usage. It waits in the same queues as checks do, so that
// one tenant's questions cannot crowd out another's checks.
func (p *Pipeline) planUsage(j *job, text []byte) {
	identity, err := check.ParseIdentity(text)
	if err == nil {
		j.usage, err = p.cfg.Engine.PlanUsage(identity)
	}
	if err != nil {
		j.only[0] = item{text: text, err: err}
		return
	}
	j.items = []item{{text: text, task: j.usage.Counters}, {text: text, task: j.usage.Leases}}
}

// usageReply answers a question about usage. The observers are not told, since nothing was decided.
func (p *Pipeline) usageReply(j *job) []byte {
	usage, err := j.usage.Reply()
	if err != nil {
		return rpc.EncodeError(err)
	}
	reply, _ := json.Marshal(usage) // Plain fields always encode.
	if int64(len(reply)) > p.cfg.MaxReplyBytes() {
		return rpc.EncodeError(rpc.Errorf(subjects.TooLarge, "the usage of %d rules does not fit the max_payload of NATS", len(usage.Usage)))
	}
	return reply
}
