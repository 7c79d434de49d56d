package policy

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/internal/check"
)

const maxRoutes = 1000

func defaultGateway() Gateway {
	return Gateway{AddressHeader: "X-Forwarded-For", OnUnreachable: FailOpen, JWT: JWT{Claims: Claims{User: "sub"}}}
}

// IsDefault says that the policy has changed none of the settings.
func (j JWT) IsDefault() bool { return j == defaultGateway().JWT }

// readGateway changes the keys that are given, and keeps the preset's values for the rest.
func (r *fileReader) readGateway(n *node) {
	gateway := &r.policy.Gateway
	r.readKeys(n, keyReaders{
		"trusted_proxies": intoList(r, &gateway.TrustedProxies, parseAllowedNetwork),
		"address_header":  into(r, &gateway.AddressHeader, parseHeaderName),
		"on_unreachable":  into(r, &gateway.OnUnreachable, oneOf(FailOpen, FailClosed)),
		"cors_origins":    intoList(r, &gateway.CORSOrigins, parseOrigin),
		"api_key_header":  into(r, &gateway.APIKeyHeader, parseAPIKeyHeader),
		"unknown_keys":    into(r, &gateway.UnknownKeys, parseUnknownKeys),
		"jwt":             r.readJWT,
		"routes":          r.readRoutes,
		"report_load":     into(r, &gateway.ReportLoad, parseCheckValue),
	})
}

func (r *fileReader) readJWT(n *node) {
	jwt := &r.policy.Gateway.JWT
	r.readKeys(n, keyReaders{
		"jwks":     into(r, &jwt.JWKS, parseJWKSSource),
		"issuer":   into(r, &jwt.Issuer, parseCheckValue),
		"audience": into(r, &jwt.Audience, parseCheckValue),
		"secret": func(n *node) {
			r.faultAt(n.line, "no secret goes in the policy; give it to weir serve as --jwt-secret")
		},
		"claims": func(n *node) {
			r.readKeys(n, keyReaders{
				"user":   into(r, &jwt.Claims.User, parseCheckValue),
				"tenant": into(r, &jwt.Claims.Tenant, parseCheckValue),
				"tier":   into(r, &jwt.Claims.Tier, parseCheckValue),
				"scopes": into(r, &jwt.Claims.Scopes, parseCheckValue),
			})
		},
	})
}

// readRoutes puts the file's routes first, and then those of the preset that fit beside them.
func (r *fileReader) readRoutes(n *node) {
	if len(n.items) > maxRoutes {
		r.faultAt(n.line, "%d routes is more than the %d allowed", len(n.items), maxRoutes)
		return
	}
	inherited, patterns := r.policy.Gateway.Routes, http.NewServeMux()
	var routes []Route
	firstLine := map[string]int{}
	for _, item := range n.asList() {
		route, disabled := r.readRoute(item)
		if route.Path == "" {
			continue
		}
		if line, repeated := firstLine[route.Path]; repeated {
			r.faultAt(item.line, "%q is given twice, first on line %d", route.Path, line)
			continue
		}
		firstLine[route.Path] = item.line
		if disabled {
			continue
		}
		if err := AddPattern(patterns, route.Path, http.NotFoundHandler()); err != nil {
			r.faultAt(item.line, "%v", err)
		}
		routes = append(routes, route)
	}
	replaced := func(route Route) bool { return firstLine[route.Path] != 0 }
	inherited = slices.DeleteFunc(onEachHost(slices.DeleteFunc(slices.Clone(inherited), replaced), routes), replaced)
	for _, route := range inherited {
		// To net/http, neither of "/health" and "GET /" is the more specific, but "GET /health" is.
		if AddPattern(patterns, route.Path, http.NotFoundHandler()) == nil {
			routes = append(routes, route)
		} else if narrowed := "GET " + route.Path; AddPattern(patterns, narrowed, http.NotFoundHandler()) == nil {
			route.Path = narrowed
			routes = append(routes, route)
		} else {
			r.warnAt(n.line, "the preset's route %q is left out, since it overlaps one of these and neither is the more specific", route.Path)
		}
	}
	r.policy.Gateway.Routes, r.policy.ownRouteLines = routes, firstLine
}

// onEachHost returns the preset's routes, and a copy of them for each host that the file's own routes name.
// To net/http any pattern with a host is more specific than one without, so "a.test/" would hide "/health".
func onEachHost(inherited, own []Route) []Route {
	routes, seen := slices.Clone(inherited), map[string]bool{"": true}
	for _, route := range own {
		_, rest := route.Method()
		host, _, _ := strings.Cut(rest, "/")
		if seen[host] {
			continue
		}
		seen[host] = true
		for _, copied := range inherited {
			if strings.HasPrefix(copied.Path, "/") {
				copied.Path = host + copied.Path
				routes = append(routes, copied)
			}
		}
	}
	return routes
}

func (r *fileReader) readRoute(item *node) (route Route, disabled bool) {
	readers := r.chargeKeys(&route.Charge)
	readers["path"] = into(r, &route.Path, parsePattern)
	readers["disabled"] = into(r, &disabled, parseBool)
	readers["only_get"] = into(r, &route.OnlyGet, parseBool)
	readers["upstream"] = into(r, &route.Upstream, parseRouteUpstream)
	readers["fields"] = func(n *node) { route.Fields = r.readFields(n) }
	readers["count"] = func(n *node) { route.Count = r.readCount(n) }
	readers["stream"] = into(r, &route.Stream, parseBool)
	readers["usage"] = into(r, &route.Usage, parseBool)
	readers["llm"] = func(n *node) {
		route.LLM = new(bool)
		into(r, route.LLM, parseBool)(n)
	}
	readers["mcp"] = into(r, &route.MCP, parseBool)
	readers["tools"] = func(n *node) {
		route.Tools = map[string]Charge{}
		r.eachEntry(n, strings.TrimSpace, func(name string, e entry) {
			var charge Charge
			r.inSection(name, func() { r.readKeys(e.value, r.chargeKeys(&charge)) })
			route.Tools[name] = charge
		})
	}
	lines := r.readKeys(item, readers)
	r.checkFields(&route, lines["fields"])
	switch {
	case lines["path"] == 0 && item.shape == mapping:
		r.faultAt(item.line, `each route needs a path, as in "- path: /search"`)
	case lines["tools"] != 0 && !route.MCP:
		r.faultAt(lines["tools"], `tools: needs "mcp: true"`)
	case lines["count"] != 0 && route.MCP:
		r.faultAt(lines["count"], "count: does not go with mcp, where a status says nothing of a tool call")
	case route.Usage && (route.Stream || route.MCP || lines["upstream"]+lines["fields"]+lines["count"]+lines["llm"] != 0):
		r.faultAt(lines["usage"], "usage: the proxy itself answers such a route, so it takes only a path")
	case route.IsLLM() && (route.MCP || lines["count"] != 0):
		r.faultAt(lines["llm"], "llm: goes with neither mcp nor count")
	case route.Stream && route.MCP:
		r.faultAt(lines["stream"], "stream: does not go with mcp, whose listening streams hold a lease already")
	}
	return route, disabled
}

func (r *fileReader) chargeKeys(charge *Charge) keyReaders {
	return keyReaders{
		"resource":  into(r, &charge.Resource, parseCheckValue),
		"service":   into(r, &charge.Service, parseCheckValue),
		"operation": into(r, &charge.Operation, parseCheckValue),
		"cost":      into(r, &charge.Cost, countBetween[int64](1, check.MaxAmount)),
	}
}

// parsePattern writes a pattern's method in upper case, with one space after it.
func parsePattern(text string) (string, error) {
	route := Route{Path: strings.Join(strings.Fields(text), " ")}
	method, rest := route.Method()
	host, path, hasPath := strings.Cut(rest, "/")
	switch {
	case !hasPath, host != "" && host != "localhost" && !strings.Contains(host, "."):
		return "", fmt.Errorf("%q needs a slash at the start of its path", text)
	case strings.Contains(path, "*"):
		return "", fmt.Errorf("%q has a *; a path that ends in a slash covers all beneath it, and {name} stands for one segment", text)
	case strings.Contains("/"+path, "/:"):
		return "", fmt.Errorf("%q has a :name; write it as {name}", text)
	case strings.ContainsAny(path, "?#"):
		return "", fmt.Errorf("%q has a query or a fragment; only the path is matched", text)
	case strings.Contains(host, ":"):
		return "", fmt.Errorf("%q has a scheme or a port; write a path, or a host and a path", text)
	}
	return strings.TrimSpace(strings.ToUpper(method) + " " + strings.ToLower(host) + "/" + path), nil
}

// sourcePosition is where net/http says that a pattern was registered: a line of Weir's own code.
var sourcePosition = regexp.MustCompile(` \(registered at [^)]*\)`)

// AddPattern is [http.ServeMux.Handle], with an error in place of its panic. The mux has no other way
// to say that a pattern is malformed, or that it overlaps another and neither is the more specific.
func AddPattern(mux *http.ServeMux, pattern string, handler http.Handler) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = errors.New(strings.Join(strings.Fields(sourcePosition.ReplaceAllString(fmt.Sprint(cause), "")), " "))
		}
	}()
	mux.Handle(pattern, handler)
	return nil
}

var validHeaderName = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

func parseHeaderName(text string) (string, error) {
	if !validHeaderName.MatchString(text) {
		return "", fmt.Errorf("%q is not the name of a header", text)
	}
	return http.CanonicalHeaderKey(text), nil
}

// parseAPIKeyHeader lets "none" drop the header that a preset names.
func parseAPIKeyHeader(text string) (string, error) {
	if text == "" || strings.EqualFold(text, "none") {
		return "", nil
	}
	return parseHeaderName(text)
}

func parseUnknownKeys(text string) (string, error) {
	choice, err := oneOf("count", RejectKeys)(text)
	if choice != RejectKeys {
		return "", err
	}
	return choice, nil
}

// parseOrigin writes an origin as a browser sends it.
func parseOrigin(text string) (string, error) {
	if text == "*" {
		return text, nil
	}
	origin, err := url.Parse(strings.ToLower(text))
	if err != nil || origin.Scheme == "" || origin.Host == "" || strings.Trim(origin.Path, "/") != "" || strings.Contains(origin.Host, "*") {
		return "", fmt.Errorf(`%q is neither an origin such as https://app.example nor "*"`, text)
	}
	defaultPort := map[string]string{"http": ":80", "https": ":443"}[origin.Scheme]
	return origin.Scheme + "://" + strings.TrimSuffix(origin.Host, defaultPort), nil
}

func parseJWKSSource(text string) (string, error) {
	if !(JWT{JWKS: text}).JWKSIsURL() {
		return text, nil
	}
	source, err := url.Parse(text)
	switch {
	case err != nil || (source.Scheme != "http" && source.Scheme != "https") || source.Host == "":
		return "", errors.New("must be an http or https URL, or the path of a file")
	case source.User != nil:
		return "", errors.New("has a user name or a password, and no secret goes in the policy")
	}
	return text, nil
}

func parseCheckValue(text string) (string, error) {
	if len(text) > check.MaxValueBytes {
		return "", fmt.Errorf("is longer than %d bytes", check.MaxValueBytes)
	}
	return text, nil
}
