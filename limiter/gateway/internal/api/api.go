// Package api serves Weir's request subjects over HTTP, with the same JSON.
//
// The routes of operators' requests, and their OpenAPI, follow from the table in package admin. To add a
// caller's route, add its subject to endpoints and describe it in openapi.json. A test fails until
// the description holds for the route's real replies.
package api

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/httpserver"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/subjects"
)

//go:embed openapi.json
var openAPI []byte

// endpoint is a subject that is served. Its path is its name, with slashes for dots.
type endpoint struct {
	subject  string
	maxBytes int64
	timeout  time.Duration
}

const (
	// maxMessageBytes is the default max_payload of NATS.
	maxMessageBytes = 1 << 20
	decideTimeout   = 2 * time.Second
	// storeTimeout is for the requests that are answered only once JetStream has stored something.
	storeTimeout = 10 * time.Second
)

var endpoints = []endpoint{
	{subjects.CheckSubject, subjects.MaxCheckBytes, decideTimeout},
	{subjects.PeekSubject, subjects.MaxCheckBytes, decideTimeout},
	{subjects.UsageSubject, subjects.MaxCheckBytes, decideTimeout},
	{subjects.BatchSubject, maxMessageBytes, decideTimeout},
	{subjects.SettleSubject, maxMessageBytes, decideTimeout},
	{subjects.LeaseAcquireSubject, subjects.MaxCheckBytes, decideTimeout},
	{subjects.LeaseRenewSubject, subjects.MaxCheckBytes, decideTimeout},
	{subjects.LeaseReleaseSubject, subjects.MaxCheckBytes, decideTimeout},
	{subjects.BroadcastSubject, maxMessageBytes, storeTimeout},
	{subjects.WebhookSendSubject, maxMessageBytes, storeTimeout},
	{subjects.WebhookStatusSubject, subjects.MaxCheckBytes, storeTimeout},
	{subjects.WebhookCancelSubject, subjects.MaxCheckBytes, storeTimeout},
}

// The error codes that only the HTTP API has.
const (
	unauthorized     subjects.Code = "unauthorized"
	forbidden        subjects.Code = "forbidden"
	notFound         subjects.Code = "not_found"
	methodNotAllowed subjects.Code = "method_not_allowed"
)

var statusOf = map[subjects.Code]int{
	subjects.BadRequest:  http.StatusBadRequest,
	subjects.KeyRefused:  http.StatusUnauthorized,
	subjects.UnknownID:   http.StatusNotFound,
	subjects.TooLarge:    http.StatusRequestEntityTooLarge,
	subjects.QueueFull:   http.StatusTooManyRequests,
	subjects.Unavailable: http.StatusServiceUnavailable,
	unauthorized:         http.StatusUnauthorized,
	forbidden:            http.StatusForbidden,
	notFound:             http.StatusNotFound,
	methodNotAllowed:     http.StatusMethodNotAllowed,
}

// Config is what the API needs.
type Config struct {
	NATS *nats.Conn
	// Limiter is nil unless this process has one.
	Limiter direct.Limiter
	// Client returns the client of the policy in force.
	Client func() *client.Client
	// Token is the bearer token. Without it the API works only if Loopback says that its port is.
	Token    string
	Loopback bool
	// AdminToken is the bearer token of the routes under /v1/admin/, which are served only if it is set.
	AdminToken string
	// Count is told the outcome of each request.
	Count func(admin.Outcome)
}

// API is an [http.Handler].
type API struct {
	cfg    Config
	byPath map[string]endpoint
	// isAct holds the subjects of operators' acts.
	isAct map[string]bool
	// describe returns the OpenAPI document.
	describe    func() ([]byte, error)
	crossOrigin http.CrossOriginProtection
}

// New makes the API.
func New(cfg Config) *API {
	a := &API{cfg: cfg, byPath: map[string]endpoint{}, isAct: map[string]bool{}, describe: func() ([]byte, error) { return openAPI, nil }}
	for _, e := range endpoints {
		a.byPath[pathOf(e.subject)] = e
	}
	if cfg.AdminToken != "" {
		for _, spec := range adminRequests() {
			a.byPath[pathOf(spec.Subject)] = endpoint{spec.Subject, 2 * subjects.MaxCheckBytes, admin.ReplyTimeout}
			a.isAct[spec.Subject] = spec.Changes
		}
		a.describe = sync.OnceValues(func() ([]byte, error) { return withAdminRoutes(openAPI) })
	}
	return a
}

func pathOf(subject string) string {
	return "/v1/" + strings.ReplaceAll(strings.TrimPrefix(subject, subjects.Prefix), ".", "/")
}

func (a *API) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if r.URL.Path == "/v1/openapi.json" && (r.Method == http.MethodGet || r.Method == http.MethodHead) {
		document, err := a.describe()
		if err != nil {
			a.writeError(w, err)
			return
		}
		_, _ = w.Write(document) // If the client has gone, there is nobody to tell.
		return
	}
	reply, err := a.answer(w, r)
	if err != nil {
		a.writeError(w, err)
		return
	}
	a.cfg.Count(outcomeOf(reply))
	_, _ = w.Write(append(reply, '\n'))
}

func (a *API) answer(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if err := a.authorize(w, r); err != nil {
		return nil, err
	}
	e, known := a.byPath[r.URL.Path]
	if !known && a.cfg.AdminToken == "" && strings.HasPrefix(r.URL.Path, adminPath) {
		return nil, rpc.Errorf(notFound, "the admin API is off, because --admin-token is not set; GET /v1/openapi.json lists the routes")
	}
	if !known {
		return nil, rpc.Errorf(notFound, "there is no route %.100q; GET /v1/openapi.json lists them", r.URL.Path)
	}
	if r.Method != http.MethodPost {
		w.Header().Set("Allow", http.MethodPost)
		return nil, rpc.Errorf(methodNotAllowed, "%s takes a POST", r.URL.Path)
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, e.maxBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, rpc.Errorf(subjects.TooLarge, "the body is more than the %d bytes allowed", e.maxBytes)
	}
	if err != nil {
		_, detail := upstream.WhyUnreadable(r)
		return nil, rpc.BadRequest("%s", detail)
	}
	if compact.Is(body) { // The limiter would answer in that form too.
		return nil, rpc.BadRequest("not valid JSON: the body is binary")
	}
	if e.subject == subjects.CheckSubject {
		return a.check(r.Context(), e, body)
	}
	if a.isAct[e.subject] {
		if body, err = withActor(body); err != nil {
			return nil, err
		}
	}
	return a.request(r.Context(), e, body)
}

// check goes through the client, so that concurrent checks share a message, and so that the policy's
// on_unreachable decides when no limiter answers.
func (a *API) check(ctx context.Context, e endpoint, body []byte) ([]byte, error) {
	request, err := check.Parse(body)
	if err != nil {
		return nil, err
	}
	if request.Cost == 0 {
		return a.request(ctx, e, body) // The client would take a cost of 0 for the default of 1.
	}
	if request.Addr.Is6() {
		request.IP = request.Addr.String() // Parsing has put the address's /64 here.
	}
	decision, err := a.cfg.Client().Check(ctx, request.Check)
	if err != nil {
		return nil, err
	}
	return decision.MarshalJSON()
}

// request passes the body on as it is, and leaves it to the role that answers to judge it.
func (a *API) request(ctx context.Context, e endpoint, body []byte) ([]byte, error) {
	reply, err := a.exchange(ctx, e, body)
	var failure subjects.ErrorReply
	if bytes.HasPrefix(reply, []byte(`{"error"`)) && json.Unmarshal(reply, &failure) == nil && failure.Error != nil {
		return nil, failure.Error
	}
	return reply, err
}

func (a *API) exchange(ctx context.Context, e endpoint, body []byte) ([]byte, error) {
	if a.cfg.Limiter != nil && a.cfg.Limiter.Serves(e.subject) {
		return direct.Ask(ctx, a.cfg.Limiter, e.subject, body, trace.Header(ctx), e.timeout)
	}
	if !a.cfg.NATS.IsConnected() {
		// NATS would keep the message, and send it long after the caller was told that it failed.
		return nil, errors.New("the gateway is not connected to NATS")
	}
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	msg, err := trace.Send(ctx, a.cfg.NATS, e.subject, body, trace.Header(ctx))
	if errors.Is(err, nats.ErrMaxPayload) {
		return nil, rpc.Errorf(subjects.TooLarge, "the body of %d bytes is past the max_payload of NATS", len(body))
	}
	if err != nil && strings.HasPrefix(e.subject, subjects.AdminPrefix) {
		return nil, admin.WithAdvice(a.cfg.NATS, e.subject, fmt.Errorf("nothing answered on %s in time, so it may yet be done: %w", e.subject, err))
	}
	if err != nil {
		return nil, fmt.Errorf("nothing answered on %s: %w", e.subject, err)
	}
	return msg.Data, nil
}

// writeError takes an error without a known code for Weir's own failure.
func (a *API) writeError(w http.ResponseWriter, err error) {
	status := http.StatusServiceUnavailable
	if coded, ok := errors.AsType[*subjects.Error](err); ok && statusOf[coded.Code] != 0 {
		status = statusOf[coded.Code]
	}
	switch status {
	case http.StatusServiceUnavailable:
		a.cfg.Count(admin.Failed)
	case http.StatusTooManyRequests:
		a.cfg.Count(admin.Refused)
	default:
		a.cfg.Count(admin.Rejected)
	}
	w.WriteHeader(status)
	_, _ = w.Write(append(rpc.EncodeError(err), '\n'))
}

// outcomeOf reads a reply as Weir writes it, without the cost of decoding it.
func outcomeOf(reply []byte) admin.Outcome {
	return admin.OutcomeOf(&subjects.Decision{
		Allowed: !bytes.HasPrefix(reply, []byte(`{"allowed":false`)), Degraded: bytes.Contains(reply, []byte(`"degraded":true`)),
	})
}

// authorize decides who may use the API. It trusts the identities in a check, so whoever may use it
// can spend anyone's limits.
func (a *API) authorize(w http.ResponseWriter, r *http.Request) error {
	switch forOperators := a.cfg.AdminToken != "" && strings.HasPrefix(r.URL.Path, adminPath); {
	case forOperators && httpserver.HasToken(r, a.cfg.AdminToken):
		return nil
	case forOperators:
		w.Header().Set("WWW-Authenticate", "Bearer")
		return rpc.Errorf(unauthorized, `send the value of --admin-token in the header "Authorization: Bearer TOKEN"`)
	case a.cfg.Token != "" && httpserver.HasToken(r, a.cfg.Token):
		return nil
	case a.cfg.Token != "":
		w.Header().Set("WWW-Authenticate", "Bearer")
		return rpc.Errorf(unauthorized, `send the value of --gateway-token in the header "Authorization: Bearer TOKEN"`)
	case !a.cfg.Loopback:
		return rpc.Errorf(forbidden, "the API is off, because --gateway is not a loopback address and --gateway-token is not set")
	case !httpserver.IsLocal(r):
		return rpc.Errorf(forbidden, "without --gateway-token, the API answers only as localhost or a loopback address, and not through a proxy")
	case a.crossOrigin.Check(r) != nil:
		return rpc.Errorf(forbidden, "without --gateway-token, the API does not answer a web page of another origin")
	}
	return nil
}
