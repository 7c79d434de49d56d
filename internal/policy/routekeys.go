package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// This file holds the values of a route's keys upstream, fields and count.

// maxRouteEntries bounds a route's fields, and its counted units, well within what a check may hold.
const maxRouteEntries = 16

// ParseUpstream reads the address of an app. One without a scheme is taken for http. The path of the
// result has no slash at its end, and for the scheme unix it is the socket's.
func ParseUpstream(text string) (*url.URL, error) {
	text = strings.TrimSpace(text)
	if !strings.Contains(text, "://") && !strings.HasPrefix(text, "unix:") {
		text = "http://" + text
	}
	target, err := url.Parse(strings.TrimRight(text, "/"))
	switch {
	case err == nil && target.Scheme == "unix" && (target.Host != "" || target.Path == ""):
		return nil, errors.New("must give the socket's whole path after three slashes, as in unix:///run/app.sock")
	case err != nil, target.Scheme != "unix" && (!slices.Contains([]string{"http", "https", "h2c"}, target.Scheme) || target.Hostname() == ""):
		return nil, errors.New("must be a URL such as http://127.0.0.1:3000, with the scheme http, https, h2c or unix")
	case target.User != nil:
		return nil, errors.New("must have no user name or password")
	case strings.ContainsAny(text, "?#"):
		return nil, errors.New("must have no query or fragment, since each request keeps its own")
	}
	return &url.URL{Scheme: target.Scheme, Host: strings.ToLower(target.Host), Path: target.Path, RawPath: target.RawPath}, nil
}

func parseRouteUpstream(text string) (string, error) {
	target, err := ParseUpstream(text)
	if err != nil {
		return "", err
	}
	return target.String(), nil
}

// FieldSource is where in a request a field's value is, such as "body.email".
type FieldSource string

// The parts of a request that a [FieldSource] can name.
const (
	InHeader = "header"
	InQuery  = "query"
	InPath   = "path"
	InBody   = "body"
)

// Split returns the part of the request, and the name within that.
func (s FieldSource) Split() (part, name string) {
	part, name, _ = strings.Cut(string(s), ".")
	return part, name
}

var validMemberName = regexp.MustCompile(`^[^\s&;=%+]*[\pL\pN][^\s&;=%+]*$`)

func parseFieldSource(text string) (FieldSource, error) {
	written, name := FieldSource(text).Split()
	part, err := oneOf(InHeader, InQuery, InPath, InBody)(written)
	switch {
	case err != nil || name == "":
		return "", fmt.Errorf("%q must be header.NAME, query.NAME, path.NAME or body.NAME", text)
	case part == InHeader:
		name, err = parseHeaderName(name)
	case part != InPath && !validMemberName.MatchString(name):
		err = fmt.Errorf("%q is not the name of a member", name)
	}
	return FieldSource(part + "." + name), err
}

// fillable lists the fields that a request may fill, besides attrs.NAME.
var fillable = []string{"account", check.User, tenantField, tierField, "intent"}

func checkFillable(field string) error {
	name, isAttr := strings.CutPrefix(field, "attrs.")
	switch {
	case isAttr && name == "credential":
		return errors.New("attrs.credential says how the gateway identified the caller, so no request may fill it")
	case isAttr && name != "", slices.Contains(fillable, field):
		return nil
	case field == check.APIKey:
		return errors.New("api_key comes from gateway.api_key_header")
	case field == ipField:
		return errors.New("ip comes from gateway.address_header")
	}
	return fmt.Errorf("a request cannot fill %q%s", field, suggest.Hint(field, append([]string{"attrs.NAME"}, fillable...)))
}

func (r *fileReader) readFields(n *node) map[string]FieldSource {
	sources := map[string]FieldSource{}
	r.eachEntry(n, fieldName, func(field string, e entry) {
		if err := checkFillable(field); err != nil {
			r.faultAt(e.line, "%v", err)
			return
		}
		r.inSection(field, func() {
			if source, ok := parseScalar(r, e.value, parseFieldSource); ok {
				sources[field] = source
			}
		})
	})
	if len(sources) > maxRouteEntries {
		r.faultAt(n.line, "%d fields is more than the %d allowed", len(sources), maxRouteEntries)
	}
	return sources
}

// Wildcard finds {name} in the route's pattern. The segment after the first slash is number 1, and 0 means that
// there is no such wildcard. The second result says that it takes the rest of the path.
func (r Route) Wildcard(name string) (segment int, toEnd bool) {
	for i, written := range strings.Split(r.Path, "/") {
		if written == "{"+name+"}" || written == "{"+name+"...}" {
			return i, strings.HasSuffix(written, "...}")
		}
	}
	return 0, false
}

// checkFields holds a route's fields up against its path, and against the headers that hold secrets.
func (r *fileReader) checkFields(route *Route, line int) {
	for _, field := range slices.Sorted(maps.Keys(route.Fields)) {
		part, name := route.Fields[field].Split()
		if segment, _ := route.Wildcard(name); part == InPath && segment == 0 && route.Path != "" {
			r.faultAt(line, "fields: %s: the path %q has no {%s}", field, route.Path, name)
		}
		r.checkLater(line, func() error {
			if part == InHeader && slices.Contains([]string{"Authorization", "Cookie", r.policy.Gateway.APIKeyHeader}, name) {
				return fmt.Errorf("fields: %s: the header %s holds a secret, which would show in events; count per user or api_key", field, name)
			}
			return nil
		})
	}
}

// Statuses is a list of HTTP statuses, such as "401", and of their classes, such as "2xx".
type Statuses []string

// Has says whether a status is listed, by itself or by its class.
func (s Statuses) Has(status int) bool {
	code := strconv.Itoa(status)
	return slices.Contains(s, code) || slices.Contains(s, code[:1]+"xx")
}

var validStatus = regexp.MustCompile(`^[1-5](\d\d|xx)$`)

func parseStatus(text string) (string, error) {
	if status := strings.ToLower(text); validStatus.MatchString(status) {
		return status, nil
	}
	return "", fmt.Errorf("%q is neither a status such as 401 nor a class such as 2xx", text)
}

func (r *fileReader) readCount(n *node) map[string]Statuses {
	counted := map[string]Statuses{}
	r.eachEntry(n, check.Name, func(unit string, e entry) {
		if _, err := parseName(unit); err != nil {
			r.faultAt(e.line, "%v", err)
		}
		r.inSection(unit, func() {
			var statuses []string
			intoList(r, &statuses, parseStatus)(e.value)
			if len(e.value.asList()) == 0 {
				r.faultAt(e.line, "needs the statuses that count, such as [401, 403] or [2xx]")
			}
			counted[unit] = statuses
		})
	})
	if len(counted) > maxRouteEntries {
		r.faultAt(n.line, "%d units is more than the %d allowed", len(counted), maxRouteEntries)
	}
	return counted
}

// reviewRoutes warns of the keys of a route that do nothing: those that need the proxy where there is only forward
// auth, and a unit that no rule counts. It also names a route that takes requests away from a count or an llm.
func (p *Policy) reviewRoutes(doors []*Door) (warnings []Fault) {
	onlyAuth := slices.Contains(doors, ForwardAuth) && !slices.Contains(doors, Proxy)
	counted := map[string]bool{}
	for _, rule := range p.Rules {
		counted[rule.Unit] = true
	}
	widerCount := p.widerRoutes(func(r *Route) bool { return r.Count != nil })
	widerLLM := p.widerRoutes(func(r *Route) bool { return r.LLM != nil })
	for _, route := range p.Gateway.Routes {
		warn := func(format string, args ...any) {
			warnings = append(warnings, Fault{p.ownRouteLines[route.Path], "gateway: routes: " + route.Path + ": " + fmt.Sprintf(format, args...)})
		}
		if onlyAuth {
			route.warnOfForwardAuth(warn)
		}
		for _, unit := range slices.Sorted(maps.Keys(route.Count)) {
			if !counted[unit] {
				warn(`count: no rule has "unit: %s"`, unit)
			}
		}
		if !slices.Contains(doors, Proxy) || p.ownRouteLines[route.Path] == 0 || route.Usage || route.MCP || route.IsLLM() {
			continue
		}
		if wider := widerCount(&route); len(wider.Count) > 0 {
			warn(`is not charged the count of the wider route %s; repeat that here, or write "count: {}" if it is free`, wider.Path)
		}
		if wider := widerLLM(&route); wider.IsLLM() && !route.onlyReads() {
			warn(`is not charged the tokens that the wider route %s is; write "llm: true" here, or "llm: false" if it is free`, wider.Path)
		}
	}
	return warnings
}

// warnOfForwardAuth names the route's keys that do nothing without the proxy.
func (r *Route) warnOfForwardAuth(warn func(format string, args ...any)) {
	for _, field := range slices.Sorted(maps.Keys(r.Fields)) {
		if part, _ := r.Fields[field].Split(); part == InBody {
			warn("fields: forward auth does not see the body, so %s stays empty; that needs the proxy", field)
		}
	}
	if len(r.Count) > 0 {
		warn("count: forward auth does not see the app's answer, so nothing is counted; that needs the proxy")
	}
	if r.Usage {
		warn("usage: forward auth answers no request itself, so the app gets these; that needs the proxy")
	}
	if r.Upstream != "" {
		warn("upstream: forward auth passes no request on; that needs the proxy")
	}
}

func (r *Route) onlyReads() bool {
	method, _ := r.Method()
	return r.OnlyGet || method == http.MethodGet || method == http.MethodHead
}

// routeHandler lets a mux hold a route.
type routeHandler struct {
	http.Handler
	route *Route
}

// endWildcard matches the end of a pattern that fits a path with nothing after its last slash.
var endWildcard = regexp.MustCompile(`\{(\$|[^/]*\.\.\.)\}$`)

// widerRoutes returns a search among the routes that give a key, for the narrowest that fits all of another's requests.
// The search returns an empty route if it finds none, or if the other gives the key itself.
func (p *Policy) widerRoutes(givesKey func(*Route) bool) func(*Route) *Route {
	mux := http.NewServeMux()
	for _, route := range p.Gateway.Routes {
		if givesKey(&route) {
			mux.Handle(route.Path, routeHandler{route: &route})
		}
	}
	return func(route *Route) *Route {
		method, rest := route.Method()
		host, path, _ := strings.Cut(rest, "/")
		// Taken as a request, a pattern's {name} fits only a wildcard, and a made-up method only a pattern without one.
		handler, _ := mux.Handler(&http.Request{Method: cmp.Or(method, "ANY"), Host: host, URL: &url.URL{Path: "/" + endWildcard.ReplaceAllString(path, "")}})
		found, fits := handler.(routeHandler)
		switch {
		case !fits, givesKey(route),
			host != "" && route.Upstream != "", // It is another app's, or leaves the charge to the routes without a host.
			found.route.OnlyGet && method != "" && !route.onlyReads(),
			strings.HasSuffix(found.route.Path, "{$}") && !strings.HasSuffix(path, "{$}"):
			return new(Route)
		}
		return found.route
	}
}
