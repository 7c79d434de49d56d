package queue

import (
	"encoding/json"

	"github.com/weir/weir/outbound/internal/store"
)

const noticeSubject = prefix + "notice"

// Notice tells every worker that a webhook was stored, or that webhooks were purged, so that the one which sends
// them can act at once. A notice can be lost. The worker then finds out at its next [Queues.Count].
type Notice struct {
	Key
	State  State `json:"lane"`
	Purged bool  `json:"purged,omitempty"`
	// High says that the webhook has a [HighMark].
	High bool `json:"high,omitempty"`
}

func (q *Queues) notify(notice Notice) {
	data, _ := json.Marshal(notice) // Plain fields always encode.
	_ = q.Client.NATS.Publish(noticeSubject, data)
}

// Watch calls receive with the notices of every worker, this one included.
func (q *Queues) Watch(receive func(Notice)) (stop func(), err error) {
	return store.Listen(q.Client.NATS, noticeSubject, func(data []byte) {
		var notice Notice
		if json.Unmarshal(data, &notice) == nil {
			receive(notice)
		}
	})
}
