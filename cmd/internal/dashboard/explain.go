package dashboard

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

const (
	// maxExplaining is how many explanations may be under way at once.
	maxExplaining = 4
	// maxExplainBytes leaves room for what surrounds the largest check.
	maxExplainBytes = subjects.MaxCheckBytes + 1024
)

// explanation is a limiter's explanation of a check, with its time.
type explanation struct {
	admin.Explained
	At time.Time `json:"at"`
}

func (d *Dashboard) serveExplain(w http.ResponseWriter, r *http.Request) {
	explained, err := d.explain(r.Context(), http.MaxBytesReader(w, r.Body, maxExplainBytes))
	if err != nil {
		replyError(w, err)
		return
	}
	reply(w, http.StatusOK, explained)
}

func (d *Dashboard) explain(ctx context.Context, body io.Reader) (e explanation, err error) {
	text, err := io.ReadAll(body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return e, rpc.Errorf(subjects.TooLarge, "a check is up to %d bytes", subjects.MaxCheckBytes)
	} else if err != nil {
		return e, err
	}
	request, err := rpc.Decode[admin.Explain](text)
	if err != nil {
		return e, err
	}
	select {
	case d.explaining <- struct{}{}:
		defer func() { <-d.explaining }()
	default:
		return e, errors.New("too many checks are being explained; try again")
	}
	e.Explained, err = askIfConnected(ctx, d.nc, func(ctx context.Context) (admin.Explained, error) {
		return admin.ExplainCheck.All(ctx, d.ifAllowed, request)
	})
	if errors.Is(err, nats.ErrNoResponders) {
		return e, errors.New("no limiter is running")
	}
	e.At = time.Now()
	return e, err
}
