package webhook_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

func ExamplePublisher_Send() {
	natsURL, receiverURL, stop := startWeir()
	defer stop()

	nc, err := nats.Connect(natsURL, nats.MaxReconnects(-1))
	if err != nil {
		log.Panic(err)
	}
	defer nc.Close()
	publisher := webhook.Publisher{NATS: nc}

	for range 2 {
		queued, err := publisher.Send(context.Background(), subjects.Webhook{
			Tenant:  "slovan",
			URL:     receiverURL,
			ID:      "match-17-goal-1", // The same id within an hour is not sent twice.
			Payload: []byte(`{"type": "match.goal", "minute": 12}`),
		})
		if answer, ok := errors.AsType[*subjects.Error](err); ok && answer.Code == subjects.QueueFull {
			fmt.Println("the tenant's queue is full; send it later")
		} else if err != nil {
			log.Panic(err)
		} else {
			fmt.Println(queued.ID, "duplicate:", queued.Duplicate)
		}
	}
	// Output:
	// match-17-goal-1 duplicate: false
	// match-17-goal-1 duplicate: true
}
