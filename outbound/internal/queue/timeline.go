package queue

import (
	"slices"
	"time"

	"github.com/weir/weir/subjects"
)

// Place is a webhook's state, and its sequence number in the stream for that state. The number is 0 if
// the webhook is no longer stored.
type Place struct {
	State subjects.WebhookState `json:"state"`
	Seq   uint64                `json:"seq,omitempty"`
}

// HistoryRecord says that a webhook has come to a new place. Its JSON is a stored format.
type HistoryRecord struct {
	// Queue and Accepted tell apart the webhooks that have had one id. A redelivery changes neither.
	Queue    string    `json:"queue"`
	Accepted time.Time `json:"accepted"`
	Place
	// From is the place that it left. It is zero in the record of its acceptance.
	From Place `json:"from,omitzero"`
	// Attempt is the attempt that moved it, if one did. Reason is why a dead webhook was given up.
	Attempt subjects.WebhookAttempt `json:"attempt,omitzero"`
	Reason  string                  `json:"reason,omitempty"`

	Host     string `json:"host"`
	Priority string `json:"priority,omitempty"`
}

// Timeline is what the history knows of one webhook.
type Timeline struct {
	// Latest says where the webhook is now, as far as the history knows.
	Latest   HistoryRecord
	Attempts []subjects.WebhookAttempt
	// Records counts the records. It is 0 if the history knows nothing.
	Records int
	// Complete says that the records lead without a gap from the webhook's acceptance to Latest.
	Complete bool
}

// timelineOf picks the newest webhook out of the records of one id, which are in the order of the stream.
//
// That is not always the order of events. One worker can record an attempt before another has recorded
// the acceptance, and a move that is repeated is recorded again. So the latest record is the last one whose
// place no other record says that the webhook has left.
func timelineOf(records []HistoryRecord) Timeline {
	if len(records) == 0 {
		return Timeline{}
	}
	newest := records[0]
	for _, record := range records {
		if !record.Accepted.Before(newest.Accepted) {
			newest = record
		}
	}
	records = slices.DeleteFunc(records, func(r HistoryRecord) bool { return r.Queue != newest.Queue || !r.Accepted.Equal(newest.Accepted) })

	left, reached := map[Place]bool{}, map[Place]bool{{}: true}
	for _, record := range records {
		left[record.From], reached[record.Place] = true, true
	}
	timeline := Timeline{Latest: newest, Records: len(records), Complete: true}
	for i, record := range records {
		if slices.Contains(records[:i], record) {
			continue
		}
		if !left[record.Place] {
			timeline.Latest = record
		}
		timeline.Complete = timeline.Complete && reached[record.From]
		if !record.Attempt.Time.IsZero() {
			timeline.Attempts = append(timeline.Attempts, record.Attempt)
		}
	}
	slices.SortStableFunc(timeline.Attempts, func(a, b subjects.WebhookAttempt) int { return a.Time.Compare(b.Time) })
	return timeline
}
