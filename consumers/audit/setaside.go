package audit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
)

const (
	setAsideSubject = rpc.InternalPrefix + "aside.v1"
	setAsideAge     = 30 * 24 * time.Hour
	// maxCopyBytes is how much of one event is kept.
	maxCopyBytes = 64 << 10
	// copyOverhead is about what the stream stores with each copy: its subject and headers.
	copyOverhead = 256
	copyTimeout  = 3 * time.Second
)

// shareBytes is what each type of event may store at once, and then again over the stream's age.
// Six types are audited, so together they cannot fill the stream, and none evicts another.
var shareBytes = int(streams.SetAside.MaxBytes) / 6 / 2

var errShareSpent = errors.New("events of this type have used up their share of the stream")

// setAside keeps copies of the events that cannot be parsed. They stay in NATS, since one may hold
// an address or a token, which the audit log must not.
type setAside struct {
	js     jetstream.JetStream
	stream jetstream.StreamConfig
	log    *zap.Logger
	count  prometheus.Counter
	// shares has an entry for each audited subject on which such an event has come.
	shares map[string]*share
	// failedAt is when a copy last could not be stored.
	failedAt time.Time
}

type share struct {
	bytes   *rate.Limiter
	logging rate.Sometimes
}

func newSetAside(settings role.Env) *setAside {
	return &setAside{
		js: settings.JS, log: settings.Logger, shares: map[string]*share{},
		stream: streams.SetAside.With(jetstream.StreamConfig{
			Description: "Weir: events that could not be parsed", Subjects: []string{setAsideSubject},
			MaxAge: setAsideAge, Replicas: settings.Replicas,
		}),
		count: promauto.With(settings.Metrics).NewCounter(prometheus.CounterOpts{
			Name: "weir_audit_set_aside_total", Help: "Events that could not be parsed.",
		}),
	}
}

// keep counts and logs an event, and stores a copy if it can. A failure must not hold up the audit
// log, and loses little: the event is still in the event stream, at the sequence that is logged.
func (s *setAside) keep(ctx context.Context, msg feed.Message, cause error) {
	own := s.shares[msg.Subject()]
	if own == nil {
		own = &share{
			bytes:   rate.NewLimiter(rate.Limit(float64(shareBytes)/setAsideAge.Seconds()), shareBytes),
			logging: rate.Sometimes{First: 20, Interval: time.Second},
		}
		s.shares[msg.Subject()] = own
	}
	data, err := msg.Data()[:min(len(msg.Data()), maxCopyBytes)], errShareSpent
	if own.bytes.AllowN(time.Now(), len(data)+copyOverhead) {
		err = s.store(ctx, &nats.Msg{Subject: setAsideSubject, Data: data, Header: nats.Header{
			"Weir-Subject":        {msg.Subject()},
			"Weir-Error":          {cause.Error()},
			jetstream.MsgIDHeader: {fmt.Sprint(msg.Position.Sequence, "-", msg.Position.Stored.UnixNano())},
		}})
	}
	s.count.Inc()
	own.logging.Do(func() {
		s.log.Warn("an event cannot be parsed, and is set aside in "+s.stream.Name,
			zap.Uint64("sequence", msg.Position.Sequence), zap.Error(cause), zap.NamedError("not_copied_because", err))
	})
}

// store creates the stream when it is first needed. After a failure it makes no attempt for a minute,
// since each might wait for its whole time-out.
func (s *setAside) store(ctx context.Context, kept *nats.Msg) error {
	if time.Since(s.failedAt) < time.Minute {
		return errors.New("the stream failed less than a minute ago")
	}
	ctx, cancel := context.WithTimeout(ctx, copyTimeout)
	defer cancel()
	_, err := s.js.PublishMsg(ctx, kept, jetstream.WithRetryAttempts(0))
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		if _, err = streams.Ensure(ctx, s.js, s.stream); err == nil {
			_, err = s.js.PublishMsg(ctx, kept)
		}
	}
	if err != nil {
		s.failedAt = time.Now()
	}
	return err
}
