package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/streams"
)

// probe is a connection that asks NATS questions, one at a time, and tells a denial from a silence.
type probe struct {
	nc *nats.Conn
	// permits is nil until the user's permissions are known. With it, nothing is tried that would be denied.
	permits *permissions
	// domain is that of JetStream, if the connected server has another. In a server's own domain, its
	// permissions apply to the plain subjects.
	domain string
}

func newProbe(url string, access broker.Access) (*probe, error) {
	nc, err := dialOnce(url, access)
	if err != nil || nc.ConnectedDomain() == access.Domain {
		return &probe{nc: nc}, err
	}
	return &probe{nc: nc, domain: access.Domain}, nil
}

func dialOnce(url string, access broker.Access, more ...nats.Option) (*nats.Conn, error) {
	quiet := nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})
	return broker.Dial(url, access, append(more, nats.Name("weir doctor"), nats.NoReconnect(), nats.Timeout(callTimeout), quiet)...)
}

// denial returns the server's refusal of what was last sent on a subject, or nil. The server answers in
// order, so any refusal has arrived once a flush returns.
func (p *probe) denial(ctx context.Context, subject string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := p.nc.FlushWithContext(ctx); err != nil {
		return err
	}
	if last := p.nc.LastError(); errors.Is(last, nats.ErrPermissionViolation) && strings.Contains(last.Error(), `"`+subject+`"`) {
		return last
	}
	return nil
}

// ask sends an empty request, and decodes the reply.
func (p *probe) ask(ctx context.Context, subject string, reply any) error {
	return p.askWith(ctx, subject, nil, reply)
}

func (p *probe) askWith(ctx context.Context, subject string, request []byte, reply any) error {
	subject = streams.InDomain(p.domain, subject)
	if p.permits != nil && !p.permits.Publish.allows(subject) {
		return nats.ErrPermissionViolation
	}
	inbox, err := p.nc.SubscribeSync(p.nc.NewInbox() + ".reply")
	if err != nil {
		return err
	}
	defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if err := errors.Join(p.nc.PublishRequest(subject, inbox.Subject, request), p.denial(ctx, subject), p.denial(ctx, inbox.Subject)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	msg, err := inbox.NextMsgWithContext(ctx)
	if err != nil {
		return err
	}
	return json.Unmarshal(msg.Data, reply)
}

// maySubscribe finds out by subscribing and at once unsubscribing. It joins no queue group, so it takes
// no request from a running replica.
func (p *probe) maySubscribe(ctx context.Context, subject string) bool {
	if sub, err := p.nc.SubscribeSync(subject); err == nil {
		_ = sub.Unsubscribe() // It fails only on a closed connection.
	}
	return !errors.Is(p.denial(ctx, subject), nats.ErrPermissionViolation)
}

func (p *probe) streamInfo(ctx context.Context, name string) (*jetstream.StreamInfo, error) {
	var reply struct {
		jetstream.StreamInfo
		Error *jetstream.APIError `json:"error"`
	}
	if err := p.ask(ctx, streamAPI("INFO", name), &reply); err != nil {
		return nil, err
	}
	if reply.Error != nil {
		return nil, reply.Error
	}
	return &reply.StreamInfo, nil
}

// streamMessage returns only the subject and the data of a stored message.
func (p *probe) streamMessage(ctx context.Context, stream string, seq uint64) (*jetstream.RawStreamMsg, error) {
	var reply struct {
		Message struct {
			Subject string `json:"subject"`
			Data    []byte `json:"data"`
		} `json:"message"`
		Error *jetstream.APIError `json:"error"`
	}
	if err := p.askWith(ctx, streamAPI("MSG.GET", stream), fmt.Appendf(nil, `{"seq": %d}`, seq), &reply); err != nil {
		return nil, err
	}
	if reply.Error != nil {
		return nil, reply.Error
	}
	return &jetstream.RawStreamMsg{Subject: reply.Message.Subject, Data: reply.Message.Data}, nil
}

func streamAPI(verb, stream string) string { return "$JS.API.STREAM." + verb + "." + stream }
