package policy

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// This file describes, as data, what each door can put in a check. reach.go holds the rules up against it.
// When a door learns to fill a field, report a unit or hold a lease, say so here and in the table of docs/policy.md.

// Door is a way by which checks reach the limiter.
type Door struct {
	// Name is how a policy and the command line write it, and Title is how a sentence does.
	Name, Title string
	// profiles returns every sort of check that the door can make.
	profiles func(*Policy, Setup) []profile
}

// The doors. The clients and the middleware come through NATS.
var (
	NATS        = &Door{"nats", "NATS", programProfiles}
	API         = &Door{"api", "the HTTP API", programProfiles}
	Proxy       = &Door{"proxy", "the proxy", proxyProfiles}
	ForwardAuth = &Door{"auth", "forward auth", forwardAuthProfiles}
	Envoy       = &Door{"envoy", "Envoy's protocol", envoyProfiles}
)

// waitsOnlyBriefly says that no door can hold a call for more than a moment. Envoy's own time-out bounds its wait.
func (s Setup) waitsOnlyBriefly() bool {
	return !slices.ContainsFunc(s.Doors, func(door *Door) bool { return door != Envoy })
}

var doors = []*Door{NATS, API, Proxy, ForwardAuth, Envoy}

// DoorNamed returns the door of that name.
func DoorNamed(text string) (*Door, error) {
	names := convertEach(doors, func(door *Door) string { return door.Name })
	name, err := oneOf(names...)(text)
	if err != nil {
		return nil, err
	}
	return doors[slices.Index(names, name)], nil
}

// Setup is what is known of a deployment besides its policy.
type Setup struct {
	Doors []*Door
	// NoJWTSecret says that tokens verify only if the policy names a key set.
	NoJWTSecret bool
}

// SetsUpGateway says whether the file itself has a gateway section, which only the proxy and forward auth read.
func (p *Policy) SetsUpGateway() bool { return p.setsUpGateway }

// profile is a sort of check: the values that each of its fields can have.
type profile struct {
	// fields is keyed by a field's name. "attrs.*" and "units.*" serve each name that has no entry of its own.
	// A field without an entry is never filled.
	fields map[string]values
	// lease says that it asks for a lease, and so meets the concurrency rules and no others.
	lease bool
	// unverified describes its caller, if that is someone whom the door lets in without knowing them.
	unverified string
}

// values is what one field of a profile can hold.
type values struct {
	listed []string
	// prefixes stand for every value that begins with one of them.
	prefixes []string
	// digests stands for every SHA-256 in hex.
	digests bool
	// optional says that a check may also lack the field.
	optional bool
}

var (
	anything = values{prefixes: []string{""}}
	perhaps  = values{prefixes: []string{""}, optional: true}
)

// only returns the values that are given. With none but "", the field is never filled.
func only(listed ...string) values {
	return values{listed: slices.DeleteFunc(listed, func(value string) bool { return value == "" })}
}

func (v values) filled() bool { return len(v.listed)+len(v.prefixes) > 0 || v.digests }

func (s *profile) of(field string) values {
	v, listed := s.fields[field]
	if unit, isUnit := strings.CutPrefix(field, "units."); isUnit && !listed && check.IsModelUnit(unit) && s.reportsTokens() {
		return perhaps // The limiter works it out, or a settlement brings it.
	}
	if family, _, dotted := strings.Cut(field, "."); dotted && !listed {
		return s.fields[family+".*"]
	}
	return v
}

// reportsTokens says whether the profile lists a kind of token, or their sum.
func (s *profile) reportsTokens() bool {
	filled := func(unit string) bool { return s.fields["units."+unit].filled() }
	return filled(subjects.Tokens) || slices.ContainsFunc(check.TokenKinds[:], filled)
}

// with returns a copy of the profile, in which some fields have other values.
func (s profile) with(changed map[string]values) profile {
	s.fields = maps.Clone(s.fields)
	maps.Copy(s.fields, changed)
	return s
}

// asLease returns the profile of the lease that is held beside such a check.
func (s profile) asLease() profile {
	s = s.with(map[string]values{nodeField: anything})
	s.lease = true
	return s
}

// freeProfiles returns the checks of a door whose callers choose some fields freely: one with a principal, and one without.
func freeProfiles(names ...string) []profile {
	anonymous := profile{fields: map[string]values{"resource": anything, tierField: anything, costField: anything, signedInField: only("false")}}
	for _, name := range names {
		anonymous.fields[name] = perhaps
	}
	signedIn := map[string]values{signedInField: only("true"), principalField: anything, check.User: perhaps, check.Token: perhaps, check.APIKey: perhaps}
	signedIn[scopesField] = perhaps // An issued key may have some.
	return []profile{anonymous.with(signedIn), anonymous}
}

var fieldsOfEnvoy = []string{"service", "operation", tenantField, "account", ipField, subnetField, "attrs.*"}

func envoyProfiles(*Policy, Setup) []profile { return freeProfiles(fieldsOfEnvoy...) }

func programProfiles(*Policy, Setup) []profile {
	profiles := freeProfiles(slices.Concat(fieldsOfEnvoy, []string{nodeField, "intent", scopesField, "id", "units.*"})...)
	return append(profiles, convertEach(profiles, profile.asLease)...)
}

// httpCallers returns a profile for each way in which the gateway identifies a request. They lack what a route decides.
func httpCallers(p *Policy, setup Setup) []profile {
	const credential = "attrs.credential"
	anonymous := profile{unverified: "a caller with no key or token", fields: map[string]values{
		ipField: anything, subnetField: anything, costField: anything,
		signedInField: only("false"), tierField: only(AnonymousTier), credential: only("none"),
	}}
	callers := []profile{anonymous}
	if p.Gateway.APIKeyHeader != "" {
		keyed := anonymous.with(map[string]values{
			signedInField: only("true"), tierField: only(DefaultTier), credential: only("api_key"),
			check.APIKey: {digests: true}, principalField: {digests: true},
		})
		keyed.unverified = "a caller with any API key"
		issued := keyed.with(map[string]values{
			credential: only(check.IssuedCredential), tierField: anything, tenantField: perhaps, check.User: perhaps, scopesField: perhaps,
		})
		issued.unverified = ""
		if callers = append(callers, issued); !p.Gateway.RejectsUnknownKeys() {
			callers = append(callers, keyed)
		}
	}
	if jwt := p.Gateway.JWT; jwt.JWKS != "" || !setup.NoJWTSecret {
		verified := anonymous.with(map[string]values{
			signedInField: only("true"), tierField: only(DefaultTier), credential: only("jwt"), check.User: anything, principalField: anything,
		})
		verified.unverified = ""
		for field, claim := range map[string]string{tenantField: jwt.Claims.Tenant, scopesField: jwt.Claims.Scopes} {
			if claim != "" {
				verified.fields[field] = perhaps
			}
		}
		if jwt.Claims.Tier+jwt.Claims.Tenant != "" {
			verified.fields[tierField] = anything
		}
		callers = append(callers, verified)
	}
	return callers
}

func forwardAuthProfiles(p *Policy, setup Setup) []profile {
	return httpProfiles(p, setup, func(route *Route, request profile) []profile {
		return []profile{route.withFields(request, InBody)}
	})
}

func proxyProfiles(p *Policy, setup Setup) []profile {
	return httpProfiles(p, setup, (*Route).proxiedProfiles)
}

// httpProfiles passes each caller's request on each route to checksOf, and collects the results.
func httpProfiles(p *Policy, setup Setup, checksOf func(route *Route, request profile) []profile) (profiles []profile) {
	callers, unrouted := httpCallers(p, setup), Route{}
	for _, route := range append(slices.Clone(p.Gateway.Routes), unrouted) {
		for _, caller := range callers {
			profiles = append(profiles, checksOf(&route, caller.with(route.requestFields()))...)
		}
	}
	preflight := callers[0].with(map[string]values{"resource": only("preflight"), "operation": only("read")})
	preflight.unverified = "" // It carries no credentials, whoever sends it.
	return append(profiles, preflight)
}

// requestFields returns what a route decides of the check for a whole request.
func (r *Route) requestFields() map[string]values {
	resource, operation := "http", only("read", "write", "mutate")
	if method, _ := r.Method(); method != "" {
		operation = only(check.OperationOf(method))
	}
	switch {
	case r.Stream:
		resource = "sse"
	case r.MCP:
		resource, operation = "mcp", only("read")
	}
	return r.fieldsOver(only(resource), operation)
}

// withFields adds what the route's fields take from a request, except from the part that the door does not see.
func (r *Route) withFields(request profile, unseen string) profile {
	for field, source := range r.Fields {
		if part, _ := source.Split(); part == unseen {
			continue
		}
		tier := request.of(tierField)
		filled := map[string]values{field: anything}
		switch field {
		case check.User:
			filled[signedInField], filled[principalField] = only("true"), anything
			tier.listed = []string{DefaultTier}
			filled[tierField] = tier
		case tenantField, tierField:
			tier.prefixes = anything.prefixes
			filled[tierField] = tier
		}
		request = request.with(filled)
	}
	return request
}

// fieldsOver returns the fields that a charge decides, given the defaults.
func (c Charge) fieldsOver(resource, operation values) map[string]values {
	if c.Resource != "" {
		resource = only(check.Fold(c.Resource))
	}
	if c.Operation != "" {
		operation = only(check.Fold(c.Operation))
	}
	return map[string]values{"resource": resource, "operation": operation, "service": only(check.Fold(c.Service))}
}

// proxiedProfiles returns the checks that the proxy makes of a request, whose body and end it sees.
func (r *Route) proxiedProfiles(request profile) []profile {
	request = r.withFields(request, "")
	units := map[string]values{}
	for unit := range r.Count {
		units["units."+unit] = only("1")
	}
	profiles := []profile{request.with(units), request.asLease()}
	if r.IsLLM() { // Its reads have neither a model nor tokens.
		call := request.with(map[string]values{modelField: anything})
		for _, unit := range append(check.TokenKinds[:], subjects.Tokens, subjects.MicroUSD) {
			units["units."+unit] = anything
		}
		profiles = append(profiles, call.with(units), call.asLease())
	}
	if !r.MCP {
		return profiles
	}
	const toolPrefix = "mcp.tool."
	profiles = append(profiles, request.with(map[string]values{"resource": only("sse")}).asLease())
	addTool := func(charge Charge, resource values) {
		charge.Service = cmp.Or(charge.Service, r.Service)
		fields := charge.fieldsOver(resource, only("read", "write", "mutate"))
		fields["intent"] = perhaps
		profiles = append(profiles, request.with(fields), request.with(fields).asLease())
	}
	addTool(Charge{}, values{prefixes: []string{toolPrefix}})
	for _, name := range slices.Sorted(maps.Keys(r.Tools)) {
		addTool(r.Tools[name], only(check.Fold(toolPrefix+name)))
	}
	return profiles
}
