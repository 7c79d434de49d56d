package dashboard

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/subjects"
)

const (
	// patience is how long a page waits for new answers. One slow role does not hold up the rest for longer.
	patience = 1500 * time.Millisecond
	// maxExplaining explanations may be under way at once.
	maxExplaining = 4
	// maxExplainBytes leaves room for what surrounds the largest check.
	maxExplainBytes = subjects.MaxCheckBytes + 1024
)

// spans are the lengths of history that a page can ask for.
var spans = map[string]time.Duration{"5m": 5 * time.Minute, "15m": 15 * time.Minute, "1h": retention}

// state is all that a page shows but the policy, which is large and seldom changes.
type state struct {
	// Now is the server's time, so that ages do not depend on the browser's clock.
	Now      time.Time                  `json:"now"`
	Traffic  traffic                    `json:"traffic"`
	Replicas reading[[]replica]         `json:"replicas"`
	Alerts   reading[alertadmin.Status] `json:"alerts"`
	Webhooks reading[webhooks]          `json:"webhooks"`
	Changes  reading[changes]           `json:"changes"`
}

func (d *Dashboard) serveState(w http.ResponseWriter, r *http.Request) {
	span, known := spans[cmp.Or(r.URL.Query().Get("span"), "5m")]
	if !known {
		replyError(w, rpc.Errorf(subjects.BadRequest, "span: must be 5m, 15m or 1h"))
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	var s state
	var all sync.WaitGroup
	all.Go(func() { s.Replicas = d.replicas.read(ctx) })
	all.Go(func() { s.Alerts = d.alerts.read(ctx) })
	all.Go(func() { s.Webhooks = d.webhooks.read(ctx) })
	all.Go(func() { s.Changes = d.changes.read(ctx) })
	all.Wait()
	s.Now, s.Traffic = time.Now(), d.history.traffic(span)
	reply(w, http.StatusOK, s)
}

func (d *Dashboard) servePolicy(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	reply(w, http.StatusOK, d.policy.read(ctx))
}

func (d *Dashboard) serveExplain(w http.ResponseWriter, r *http.Request) {
	explained, err := d.explain(r.Context(), http.MaxBytesReader(w, r.Body, maxExplainBytes))
	if err != nil {
		replyError(w, err)
		return
	}
	reply(w, http.StatusOK, explained)
}

func (d *Dashboard) explain(ctx context.Context, body io.Reader) (explained limiteradmin.Explained, err error) {
	text, err := io.ReadAll(body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return explained, rpc.Errorf(subjects.TooLarge, "a check is up to %d bytes", subjects.MaxCheckBytes)
	} else if err != nil {
		return explained, err
	}
	request, err := rpc.Decode[limiteradmin.Explain](text)
	if err != nil {
		return explained, err
	}
	select {
	case d.explaining <- struct{}{}:
		defer func() { <-d.explaining }()
	default:
		return explained, errors.New("too many checks are being explained; try again")
	}
	explained, err = overNATS(ctx, d.nc, func(ctx context.Context) (limiteradmin.Explained, error) {
		return rpc.Call[limiteradmin.Explained](ctx, d.nc, limiteradmin.ExplainSubject, request)
	})
	if errors.Is(err, nats.ErrNoResponders) {
		err = errors.New("no limiter is running; start one with weir serve --roles limiter")
	}
	return explained, err
}

func replyError(w http.ResponseWriter, err error) {
	status := http.StatusServiceUnavailable
	if coded, ok := errors.AsType[*subjects.Error](err); ok && coded.Code != subjects.Unavailable {
		status = http.StatusBadRequest
	}
	reply(w, status, json.RawMessage(rpc.EncodeError(err)))
}

func reply(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // It fails only when the page has gone.
}
