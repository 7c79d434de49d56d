package simulate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"reflect"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/identity"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// logEntry is what an access log says of one request.
type logEntry struct {
	time time.Time
	// The request's Header has only what the server logged, and may be nil.
	route.Request
	// allHeaders says that the server logs every header, so one that is missing was not sent.
	allHeaders bool
	// client is the address that the server saw. Traefik gives all those of X-Forwarded-For.
	client string
	user   string
}

var errNoRequest = errors.New("it holds no HTTP request")

// signedIn holds the attributes of a request whose user the log names. The gateway would know that
// user from a token.
var signedIn = map[string]string{"credential": identity.JWT}

func logConverter(parse func([]byte) (logEntry, error), draft, current *policy.Policy) converter {
	underDraft := newLogRouter(draft)
	// underCurrent stays nil if both policies make the same checks of a request.
	var underCurrent *logRouter
	if current != nil && !reflect.DeepEqual(draft.Gateway, current.Gateway) {
		underCurrent = newLogRouter(current)
	}
	return func(line []byte) (*Call, error) {
		entry, err := parse(line)
		if err == nil {
			err = entry.complete()
		}
		if err != nil {
			return nil, err
		}
		call := &Call{Time: entry.time}
		call.Draft, err = underDraft.checks(&entry)
		call.Current = call.Draft
		if err == nil && underCurrent != nil {
			call.Current, err = underCurrent.checks(&entry)
		}
		if err != nil {
			return nil, err
		}
		return call, nil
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
	if e.Header == nil {
		e.Header = http.Header{}
	}
	e.Header.Add(name, value)
}

// logRouter makes of a logged request the checks that the gateway role would, under one policy.
type logRouter struct {
	routes     *route.Table
	identifier *identity.Identifier
	// addresses is nil if the policy trusts no proxy.
	addresses *httpcall.AddressResolver
}

func newLogRouter(p *policy.Policy) *logRouter {
	g := &logRouter{routes: route.NewTable(p), identifier: identity.New(identity.Config{Policy: p})}
	if trusted := p.Gateway.TrustedProxies; len(trusted) > 0 {
		g.addresses = httpcall.NewAddressResolver(trusted, p.Gateway.AddressHeader, slog.New(slog.DiscardHandler))
	}
	return g
}

func (g *logRouter) checks(entry *logEntry) ([]*check.Request, error) {
	address, err := g.address(entry)
	if err != nil {
		return nil, err
	}
	caller := subjects.Check{User: entry.user, Attrs: signedIn}
	if entry.user == "" {
		// The identifier has no keys for tokens, so it fetches nothing and needs no real context.
		if caller, _, err = g.identifier.Identify(context.Background(), entry.Header); err != nil {
			return nil, err
		}
	}
	matches, err := g.routes.Match(entry.Request, caller)
	if err != nil {
		return nil, err
	}
	requests := make([]*check.Request, len(matches))
	for i := range matches {
		requests[i] = check.Described(matches[i].Check, address)
	}
	return requests, nil
}

func (g *logRouter) address(entry *logEntry) (netip.Addr, error) {
	client := strings.TrimSpace(entry.client)
	if client == "unix:" || client == "@" { // This is how nginx and Go's servers name a peer on a Unix socket.
		client = "127.0.0.1"
	}
	address, err := check.ParseAddress(client)
	if err != nil || g.addresses == nil || entry.Header == nil {
		return address, err
	}
	return check.ParseAddress(g.addresses.Client(&http.Request{RemoteAddr: address.String(), Header: entry.Header}))
}
