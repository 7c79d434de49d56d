package simulate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/identity"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// logEntry is what an access log says of one request. Its strings may be parts of the whole line.
type logEntry struct {
	time time.Time
	// The request's Header has only what the server logged.
	route.Request
	// allHeaders says that the server logs every header, so one that is missing was not sent.
	allHeaders bool
	// client is the address that the server saw. Traefik gives all those of X-Forwarded-For.
	client string
	user   string
	// headerValues is the memory of the values in Header.
	headerValues []string
}

var errNoRequest = errors.New("it holds no HTTP request")

// signedIn holds the attributes of a request whose user the log names. The gateway would know that
// user from a token.
var signedIn = map[string]string{"credential": identity.JWT}

func logConverter(parse lineParser, draft, current *policy.Policy) converter {
	underDraft := newLogRouter(draft)
	// underCurrent stays nil if both policies make the same checks of a request.
	var underCurrent *logRouter
	if current != nil && !reflect.DeepEqual(draft.Gateway, current.Gateway) {
		underCurrent = newLogRouter(current)
	}
	entry := new(logEntry)
	return func(line []byte) (Call, error) {
		entry.reset()
		if err := parse(line, entry); err != nil {
			return Call{}, err
		}
		if err := entry.complete(); err != nil {
			return Call{}, err
		}
		asked, err := underDraft.ask(entry)
		if err != nil || underCurrent == nil {
			return Call{entry.time, asked}, err
		}
		other, err := underCurrent.ask(entry)
		if err != nil {
			return Call{}, err
		}
		return Call{entry.time, &Asked{Draft: asked.Draft, Current: other.Current}}, nil
	}
}

// reset empties the entry for the next line, and keeps the memory of its headers unless they were very many.
func (e *logEntry) reset() {
	const maxKeptHeaders = 64
	if e.Header == nil || len(e.headerValues) > maxKeptHeaders {
		e.Header, e.headerValues = http.Header{}, nil
	}
	clear(e.Header)
	*e = logEntry{Request: route.Request{Header: e.Header}, headerValues: e.headerValues[:0]}
}

// detach copies what a route's fields can be read from, so that a check does not keep its whole line in memory.
func (e *logEntry) detach() {
	e.Host, e.Target = strings.Clone(e.Host), strings.Clone(e.Target)
	for _, values := range e.Header {
		for i := range values {
			values[i] = strings.Clone(values[i])
		}
	}
}

// complete validates the entry, and fills in the headers that the log implies.
func (e *logEntry) complete() error {
	switch {
	case e.Method == "" || e.Target == "":
		return errNoRequest
	case len(e.user) > check.MaxValueBytes:
		return fmt.Errorf("its user is longer than %d bytes", check.MaxValueBytes)
	case e.user == "-":
		e.user = ""
	}
	if last := strings.LastIndexByte(e.client, ','); last >= 0 {
		e.setHeader("X-Forwarded-For", e.client[:last])
		e.client = e.client[last+1:]
	}
	// Nearly every OPTIONS request is a CORS preflight, but most logs lack the headers that say so.
	if e.Method == http.MethodOptions && !e.allHeaders {
		e.setHeader("Origin", "unknown")
		e.setHeader("Access-Control-Request-Method", "unknown")
	}
	e.SomeHeaders = true // Even a server that logs them all hides the secret ones.
	return checkTime(e.time)
}

// setHeader ignores the marks that servers write for a header that is missing or secret.
func (e *logEntry) setHeader(name, value string) {
	if value == "" || value == "-" || value == "REDACTED" {
		return
	}
	name, e.headerValues = http.CanonicalHeaderKey(name), append(e.headerValues, value)
	if earlier := e.Header[name]; earlier != nil {
		e.Header[name] = append(earlier, value)
	} else {
		e.Header[name] = slices.Clip(e.headerValues[len(e.headerValues)-1:])
	}
}

// logRouter makes of a logged request the checks that the gateway role would, under one policy.
type logRouter struct {
	routes     *route.Table
	identifier *identity.Identifier
	// addresses is nil if the policy trusts no proxy.
	addresses *httpcall.AddressResolver
	recent    *recent[usualRequest]
	spare     [1]route.Match
}

// usualRequest is all that a check depends on, if its route has no fields and counts no answers.
type usualRequest struct {
	address                           netip.Addr
	route                             *policy.Route
	resource, operation, user, apiKey string
}

func newLogRouter(p *policy.Policy) *logRouter {
	g := &logRouter{routes: route.NewTable(p), identifier: identity.New(identity.Config{Policy: p}), recent: newRecent[usualRequest]()}
	if trusted := p.Gateway.TrustedProxies; len(trusted) > 0 {
		g.addresses = httpcall.NewAddressResolver(trusted, p.Gateway.AddressHeader, slog.New(slog.DiscardHandler))
	}
	return g
}

func (g *logRouter) ask(entry *logEntry) (*Asked, error) {
	address, err := g.address(entry)
	if err != nil {
		return nil, err
	}
	caller := subjects.Check{User: strings.Clone(entry.user), Attrs: signedIn}
	if entry.user == "" {
		// The identifier has no keys for tokens, so it fetches nothing and needs no real context.
		if caller, _, err = g.identifier.Identify(context.Background(), entry.Header); err != nil {
			return nil, err
		}
	}
	if g.routes.HasFields() {
		entry.detach()
	}
	matches, err := g.routes.MatchInto(g.spare[:], entry.Request, caller)
	if err != nil {
		return nil, err
	}
	first := &matches[0]
	if len(matches) > 1 || len(first.Route.Fields)+len(first.Route.Count) > 0 {
		return askedBy(matches, address), nil
	}
	key := usualRequest{address, first.Route, first.Check.Resource, first.Check.Operation, caller.User, caller.APIKey}
	place := g.recent.placeOf(key)
	if place.key != key {
		place.key, place.asked = key, askedBy(matches, address)
	}
	return place.asked, nil
}

func askedBy(matches []route.Match, address netip.Addr) *Asked {
	requests := make([]*check.Request, len(matches))
	for i := range matches {
		requests[i] = check.Described(matches[i].Check, address)
	}
	return &Asked{Draft: requests, Current: requests}
}

func (g *logRouter) address(entry *logEntry) (netip.Addr, error) {
	client := strings.TrimSpace(entry.client)
	if client == "unix:" || client == "@" { // This is how nginx and Go's servers name a peer on a Unix socket.
		client = "127.0.0.1"
	}
	address, err := check.ParseAddress(client)
	if err != nil || g.addresses == nil || len(entry.Header) == 0 {
		return address, err
	}
	return check.ParseAddress(g.addresses.Client(&http.Request{RemoteAddr: address.String(), Header: entry.Header}))
}
