package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

type webhookSendCommand struct {
	remote `embed:""`

	URL      string               `arg:"" help:"Where to POST."`
	Tenant   string               `required:"" help:"Whose webhook it is."`
	Payload  string               `xor:"body" placeholder:"JSON" help:"The body, as JSON."`
	Body     string               `xor:"body" placeholder:"TEXT" help:"The body, as any text."`
	File     kong.FileContentFlag `xor:"body" placeholder:"FILE" help:"The body, from a file; - is standard input."`
	Header   []string             `short:"H" sep:"none" placeholder:"'NAME: VALUE'" help:"A further header. Repeat it for more."`
	ID       string               `name:"id" help:"Makes it safe to send again within an hour."`
	Queue    string               `help:"A queue of the policy. The default is webhooks."`
	TTL      string               `name:"ttl" placeholder:"10m" help:"How long it is worth delivering."`
	Priority string               `placeholder:"high" help:"With high, it takes the tenant's next slot."`
	Count    int                  `short:"n" default:"1" help:"Queue this many copies."`
}

func (c *webhookSendCommand) Run(ctx context.Context, term terminal) error {
	hook, err := c.webhook()
	if err != nil {
		return err
	}
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	for range c.Count {
		queued, err := webhook.Publisher{NATS: nc, Patience: -1}.Send(ctx, hook)
		if errors.Is(err, nats.ErrNoResponders) {
			return errors.New("NATS is up, but no Weir takes webhooks; is the outbound role running?")
		} else if err != nil {
			return cmp.Or(nc.LastError(), err) // A missing permission shows only on the connection.
		}
		verdict := "queued"
		if queued.Duplicate {
			verdict = "duplicate"
		}
		if err := c.print(term, queued, func() { fmt.Fprintln(term.out, verdict, harmless(queued.ID)) }); err != nil {
			return err
		}
	}
	return nil
}

func (c *webhookSendCommand) webhook() (subjects.Webhook, error) {
	hook := subjects.Webhook{
		Tenant: c.Tenant, URL: c.URL, Payload: []byte(c.Payload), Body: cmp.Or(c.Body, string(c.File)),
		ID: c.ID, Queue: c.Queue, Priority: c.Priority, Headers: map[string]string{},
	}
	ttl, err := policy.ParseDuration(cmp.Or(c.TTL, "0"))
	hook.TTLMS = ttl.Milliseconds()
	switch {
	case err != nil:
		return hook, fmt.Errorf("--ttl: %w", err)
	case c.Payload == "" && hook.Body == "":
		return hook, errors.New("give the body with --payload, --body or --file")
	case c.Count < 1:
		return hook, errors.New("-n: must be at least 1")
	}
	for _, line := range c.Header {
		name, value, found := strings.Cut(line, ":")
		if _, repeated := hook.Headers[name]; !found || repeated {
			return hook, errors.New(`--header: write each as "Name: value", and each name once`)
		}
		hook.Headers[name] = value
	}
	return hook, nil
}
