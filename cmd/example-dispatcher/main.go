// Command example-dispatcher turns the notifications of broadcasts into paced webhooks, one for each
// recipient. A real dispatcher would look each recipient's URL up; this one fills in a template.
//
//	example-dispatcher -url 'https://hooks.example.com/{tenant}/{recipient}'
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

func main() {
	server := flag.String("nats", nats.DefaultURL, "NATS URL")
	template := flag.String("url", "", "where to POST; {tenant} and {recipient} are filled in")
	flag.Parse()
	if *template == "" {
		log.Fatal("-url is required")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *server, *template)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, server, template string) error {
	nc, err := nats.Connect(server, nats.MaxReconnects(-1))
	if err != nil {
		return fmt.Errorf("connect to NATS: %w", err)
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	// A durable consumer also gets what was broadcast while the dispatcher was away.
	consumer, err := js.CreateOrUpdateConsumer(ctx, "WEIR_NOTIFICATIONS", jetstream.ConsumerConfig{
		Durable: "example-dispatcher", AckPolicy: jetstream.AckExplicitPolicy,
		MaxAckPending: -1, // With a limit, the notifications of one tenant with a full queue could stop all others.
	})
	if err != nil {
		return fmt.Errorf("read the notifications (is Weir's broadcast role running?): %w", err)
	}
	publisher := webhook.Publisher{NATS: nc}
	consuming, err := consumer.Consume(func(msg jetstream.Msg) {
		if err := acknowledge(msg, dispatch(ctx, publisher, template, msg)); err != nil {
			log.Print(err)
		}
	})
	if err != nil {
		return err
	}
	defer consuming.Stop()
	select {
	case <-ctx.Done():
		return nil
	case <-consuming.Closed():
		return errors.New("the consumer is gone")
	}
}

func dispatch(ctx context.Context, publisher webhook.Publisher, template string, msg jetstream.Msg) error {
	var n subjects.Notification
	metadata, err := msg.Metadata()
	if err := errors.Join(err, json.Unmarshal(msg.Data(), &n)); err != nil {
		return &subjects.Error{Code: subjects.BadRequest, Message: err.Error()}
	}
	_, err = publisher.Send(ctx, subjects.Webhook{
		Tenant:  n.Tenant,
		URL:     strings.NewReplacer("{tenant}", escape(n.Tenant), "{recipient}", escape(n.Recipient)).Replace(template),
		Payload: msg.Data(),
		// If this notification is read a second time, Weir sees that its webhook is a duplicate.
		ID: fmt.Sprint("notification-", metadata.Sequence.Stream),
	})
	return err
}

// escape makes an id safe to put in a URL's path or query.
func escape(id string) string { return strings.ReplaceAll(url.QueryEscape(id), "+", "%20") }

// acknowledge tells JetStream whether to offer a notification again, given the error from sending its webhook.
func acknowledge(msg jetstream.Msg, err error) error {
	answer, answered := errors.AsType[*subjects.Error](err)
	switch {
	case err == nil:
		return msg.Ack()
	case answered && (answer.Code == subjects.BadRequest || answer.Code == subjects.TooLarge):
		return errors.Join(err, msg.Term())
	default: // The queue is full, or Weir is away.
		return errors.Join(err, msg.NakWithDelay(30*time.Second))
	}
}
