package queue

import (
	"encoding/json"

	"github.com/weir/weir/outbound/internal/store"
)

const noticeSubject = prefix + "notice"

// Notice tells every worker that a lane has grown, or was purged. It can be lost, so it only saves
// waiting for the next [Queues.Census].
type Notice struct {
	Key
	Lane   Lane `json:"lane"`
	Purged bool `json:"purged,omitempty"`
}

func (q *Queues) notify(notice Notice) {
	data, _ := json.Marshal(notice) // Plain fields always encode.
	_ = q.client.NATS.Publish(noticeSubject, data)
}

// Watch passes on every worker's notices.
func (q *Queues) Watch(receive func(Notice)) (stop func(), err error) {
	return store.Listen(q.client.NATS, noticeSubject, func(data []byte) {
		var notice Notice
		if json.Unmarshal(data, &notice) == nil {
			receive(notice)
		}
	})
}
