package policy

import (
	"net/netip"
	"strings"
)

// Gateway says how the gateway role turns HTTP requests into checks.
type Gateway struct {
	// TrustedProxies are the peers whose AddressHeader is believed, and which may ask for forward auth.
	TrustedProxies []netip.Prefix `json:"trusted_proxies,omitempty" yaml:"trusted_proxies,omitempty,flow"`
	AddressHeader  string         `json:"address_header"`
	// OnUnreachable is [FailOpen] or [FailClosed]. It applies when no limiter answers.
	OnUnreachable FailureMode `json:"on_unreachable"`
	// CORSOrigins are the web origins that may read a refusal. "*" stands for all.
	CORSOrigins []string `json:"cors_origins,omitempty" yaml:"cors_origins,omitempty,flow"`
	JWT         JWT      `json:"jwt"`
	// APIKeyHeader is empty when API keys are not looked for.
	APIKeyHeader string `json:"api_key_header,omitempty"`
	// UnknownKeys is [RejectKeys], or empty if a key that Weir did not issue is counted like any other.
	UnknownKeys string  `json:"unknown_keys,omitempty"`
	Routes      []Route `json:"routes,omitempty"`
	// ReportLoad is the service under whose name the proxy reports how the app is doing. If it is empty,
	// the proxy reports nothing.
	ReportLoad string `json:"report_load,omitempty"`
}

// RejectKeys is the value of [Gateway.UnknownKeys] under which only issued keys are valid, at every door.
const RejectKeys = "reject"

// RejectsUnknownKeys says whether only issued keys are valid.
func (g *Gateway) RejectsUnknownKeys() bool { return g.UnknownKeys == RejectKeys }

// JWT says which bearer tokens the gateway believes, and what it reads from them.
type JWT struct {
	// JWKS is the URL or the file of the public keys.
	JWKS     string `json:"jwks,omitempty"`
	Issuer   string `json:"issuer,omitempty"`
	Audience string `json:"audience,omitempty"`
	Claims   Claims `json:"claims" yaml:"claims,flow"`
}

// Claims names the claim that fills each field of a check. An empty name leaves the field empty.
type Claims struct {
	User   string `json:"user"`
	Tenant string `json:"tenant,omitempty"`
	Tier   string `json:"tier,omitempty"`
	Scopes string `json:"scopes,omitempty"`
}

// Route says how the requests that fit a net/http pattern are charged.
type Route struct {
	// Path is the pattern, such as "POST /datasets/{id}".
	Path   string `json:"path"`
	Charge `yaml:",inline"`
	// OnlyGet hides the route from every method but GET and HEAD. A method in Path would do the same, but
	// net/http would then refuse a narrower path without one, such as /static/private/ beside GET /static/.
	OnlyGet bool `json:"only_get,omitempty"`
	// Upstream, if set, is the app for the requests that fit, and for narrower routes that name none.
	Upstream string `json:"upstream,omitempty"`
	// Fields says, by a field of the check, where in the request its value is.
	Fields map[string]FieldSource `json:"fields,omitempty" yaml:"fields,omitempty,flow"`
	// Count says, by a unit, at which of the app's statuses a request counts as one of it. An empty one that is not
	// nil says that the route is free on purpose.
	Count map[string]Statuses `json:"count,omitzero" yaml:"count,omitzero,flow"`
	// Stream makes a request hold a lease for as long as it is open.
	Stream bool `json:"stream,omitempty"`
	// Usage makes the proxy itself answer, with what the caller has used.
	Usage bool `json:"usage,omitempty"`
	// LLM makes the proxy read calls to a model provider's API, and charge their tokens. False says that the route is free on purpose.
	LLM *bool `json:"llm,omitzero"`
	// MCP makes each tool call in a request a check of its own.
	MCP bool `json:"mcp,omitempty"`
	// Tools holds, by the tool's name, the charges that differ from the default.
	Tools map[string]Charge `json:"tools,omitempty"`
}

// Charge holds the fields of a check that a route or a tool decides. Each has a default.
type Charge struct {
	Resource  string `json:"resource,omitempty"`
	Service   string `json:"service,omitempty"`
	Operation string `json:"operation,omitempty"`
	Cost      int64  `json:"cost,omitempty"`
}

// IsLLM says whether the route's requests are calls to a model provider's API.
func (r *Route) IsLLM() bool { return r.LLM != nil && *r.LLM }

// Method splits the route's pattern into its method, which may be empty, and the rest.
func (r Route) Method() (method, rest string) {
	if first, after, found := strings.Cut(r.Path, " "); found && !strings.Contains(first, "/") {
		return first, after
	}
	return "", r.Path
}

// JWKSIsURL says whether the keys are fetched over HTTP rather than read from a file.
func (j JWT) JWKSIsURL() bool { return strings.Contains(j.JWKS, "://") }
