package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/jsonschema-go/jsonschema"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

type content struct {
	Ref     string `json:"$ref"`
	Content map[string]struct{ Schema *jsonschema.Schema }
}

type openAPI struct {
	OpenAPI string
	Paths   map[string]struct {
		Post struct {
			RequestBody content
			Responses   map[string]content
		}
	}
	Components struct {
		Responses map[string]content
		Schemas   map[string]*jsonschema.Schema
	}
}

// readOpenAPI forbids the fields that a schema does not list, which the published document leaves open.
func readOpenAPI(t *testing.T, d *deployment) *openAPI {
	text := strings.ReplaceAll(get(t, d.api+"/v1/openapi.json").expect(200, `"openapi": "3.1.0"`).body, "#/components/schemas/", "#/$defs/")
	var document openAPI
	testenv.Must(t, json.Unmarshal([]byte(text), &document))
	for _, schema := range document.Components.Schemas {
		schema.AdditionalProperties = &jsonschema.Schema{Not: &jsonschema.Schema{}}
	}
	return &document
}

func (o *openAPI) validate(described content, text string) error {
	if described.Ref != "" {
		described = o.Components.Responses[strings.TrimPrefix(described.Ref, "#/components/responses/")]
	}
	schema := described.Content["application/json"].Schema
	if schema == nil {
		return fmt.Errorf("it is not described")
	}
	resolved, err := (&jsonschema.Schema{AllOf: []*jsonschema.Schema{schema}, Defs: o.Components.Schemas}).Resolve(nil)
	if err != nil {
		return err
	}
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		return err
	}
	return resolved.Validate(value)
}

func TestTheAPIAnswersAsItsOpenAPISays(t *testing.T) {
	t.Parallel()
	const policy = "extends: platform\noutbound: {allow_networks: [127.0.0.1], queues: {shut: {rate: 0/hour, max_pending: 1}}}"
	d := deploy(t, policy, nil)
	var stops []func()
	for _, run := range []func(context.Context, outbound.Config) error{outbound.Run, outbound.RunBroadcast} {
		stops = append(stops, testenv.Run(t, func(ctx context.Context, ready func()) error {
			return run(ctx, outbound.Config{Env: role.Env{NATS: d.nc, Policy: []byte(policy), Ready: ready}})
		}))
	}
	document, answered := readOpenAPI(t, d), map[string]bool{}
	post := func(route, body string, status int, pieces ...string) {
		t.Helper()
		got, operation := send(t, "POST", d.api+"/v1/"+route, body).expect(status, pieces...), document.Paths["/v1/"+route].Post
		if err := document.validate(operation.Responses[fmt.Sprint(got.status)], got.body); err != nil {
			t.Errorf("the reply %d of %s: %v", got.status, route, err)
		}
		if err := document.validate(operation.RequestBody, body); (err == nil) != (status != 400 && status != 413) {
			t.Errorf("the request to %s that got %d: %v", route, status, err)
		}
		answered["/v1/"+route] = answered["/v1/"+route] || status == 200
	}
	const (
		export   = `{"resource":"data-export","user":"ada","headers":true,"detail":true}`
		reserved = `{"resource":"ai","user":"ada","id":"c1","units":{"tokens":4000}}`
		lease    = `{"resource":"sse","user":"ada","id":"s1"}`
	)
	post("check", `{"resource":"data-export","user":"ada","cost":0}`, 200, `"remaining":1`)
	post("check", export, 200, `"allowed":true`, `"gates"`, `"X-RateLimit-Limit"`)
	post("check", export, 200, `"allowed":false`, `"about"`)
	post("usage", `{"tenant":"slovan","user":"ada"}`, 200, `"rule":"tenant-total"`)
	post("peek", `{"resource":"health"}`, 200, `"bypass"`)
	post("check", reserved, 200, `"remaining":46000`)
	post("check", reserved, 200, `"duplicate":true`)
	post("settle", `{"check":`+reserved+`,"units":{"tokens":1}}`, 200, `"settled":true`)
	post("settle", `{"check":`+strings.Replace(reserved, "c1", "c2", 1)+`}`, 404, "unknown_id")
	known, unknown := `{"check":`+reserved+`}`, `{"check":`+strings.Replace(reserved, "c1", "c2", 1)+`}`
	post("settle", "["+strings.Repeat(known+",", subjects.MaxBatch-1)+unknown+"]", 200, `"settled":true`, "unknown_id")
	post("batch", `[`+export+`,{"resource":"r","tier":"none"}]`, 200, `"allowed":false`, `"bad_request"`)
	post("lease/acquire", lease, 200, "lease_ttl_ms")
	post("lease/renew", lease, 200, `"held":true`)
	post("lease/release", lease, 200, `"held":true`)
	post("broadcast", `{"check":{"resource":"broadcast.send","tenant":"t","id":"b"},"recipients":["a"],"payload":1}`, 200, `"recipients":1`)
	webhook := `{"tenant":"t","queue":"shut","url":"` + d.app.URL + `","payload":{}}`
	post("webhook/send", webhook, 200, `"duplicate":false`)
	post("webhook/send", webhook, 429, "queue_full")
	const ref = `{"tenant":"u","id":"w1"}`
	post("webhook/send", `{"tenant":"u","id":"w1","queue":"shut","priority":"high","url":"`+d.app.URL+`","payload":{}}`, 200, `"w1"`)
	post("webhook/status", ref, 200, `"state":"pending"`, `"priority":"high"`)
	post("webhook/cancel", ref, 200, `"cancelled":true`)
	post("webhook/status", `{"tenant":"t","id":"w1"}`, 404, "unknown_id")
	for path := range document.Paths {
		route := strings.TrimPrefix(path, "/v1/")
		post(route, `{"usr":1}`, 400, "bad_request")
		if !answered[path] {
			t.Errorf("no reply of %s was held against its description", path)
		}
	}
	post("check", `{"resource":"`+strings.Repeat("r", 20_000)+`"}`, 413, "too_large")
	stops[0]()
	post("webhook/send", webhook, 503, "unavailable")

	send(t, "POST", d.api+"/v1/admin/reset", "{}").expect(404, "openapi.json")
	get(t, d.api+"/v1/check").expect(405, "Allow: POST")
}

func TestOpenAPIHasEveryFieldOfTheMessages(t *testing.T) {
	t.Parallel()
	schemas := readOpenAPI(t, deploy(t, "version: 1", nil)).Components.Schemas
	for _, message := range []any{
		subjects.Check{}, subjects.Decision{}, subjects.Gate{}, subjects.RuleSummary{}, subjects.Key{}, subjects.Settle{}, subjects.Settled{},
		subjects.Held{}, subjects.UsageReply{}, subjects.RuleUsage{}, subjects.Broadcast{}, subjects.Webhook{}, subjects.Queued{}, subjects.Error{},
		subjects.WebhookRef{}, subjects.WebhookStatus{}, subjects.WebhookAttempt{}, subjects.Cancelled{},
	} {
		goType := reflect.TypeOf(message)
		var fields []string
		for field := range goType.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			fields = append(fields, name)
		}
		slices.Sort(fields)
		if diff := cmp.Diff(fields, slices.Sorted(maps.Keys(schemas[goType.Name()].Properties))); diff != "" {
			t.Errorf("%s in openapi.json: %s", goType.Name(), diff)
		}
	}
}

func TestACheckOverHTTPKeepsItsWholeAddress(t *testing.T) {
	t.Parallel()
	d := deploy(t, `bypass: [{name: one, match: {ip: "2001:db8::7/128"}}]`, nil)
	send(t, "POST", d.api+"/v1/check", `{"resource":"r","ip":"[2001:db8::7]:443"}`).expect(200, `"bypass":"one"`)
}

func TestTheAPITakesNoCompactBatch(t *testing.T) {
	t.Parallel()
	send(t, "POST", deploy(t, perAddress, nil).api+"/v1/batch", "\x01\x10"+`{"resource":"r"}`).expect(400, "not valid JSON")
}

func TestTheAPIIsGuarded(t *testing.T) {
	t.Parallel()
	const check = `{"resource":"r"}`
	url := deploy(t, "version: 1", nil).api + "/v1/check"
	send(t, "POST", url, check, "Host: localhost").expect(200)
	send(t, "POST", url, check, "Host: localhost", "X-Forwarded-For: 192.0.2.7").expect(403, "not through a proxy")
	send(t, "POST", url, check, "Host: rebound.example").expect(403, "only as localhost")
	send(t, "POST", url, check, "Origin: https://page.example").expect(403, "another origin")
	send(t, "POST", url, check, "Sec-Fetch-Site: cross-site").expect(403, "another origin")

	d := deploy(t, "version: 1", nil, func(cfg *gateway.Config) { cfg.Token = "s3cret" })
	send(t, "POST", d.api+"/v1/check", check).expect(401, "--gateway-token")
	send(t, "POST", d.api+"/v1/check", check, "Authorization: Bearer s3cre").expect(401)
	send(t, "POST", d.api+"/v1/check", check, "Authorization: Bearer s3cret", "Host: weir.example").expect(200)
	get(t, d.api+"/v1/auth", "X-Forwarded-Method: GET", "X-Forwarded-Uri: /").expect(200)
}
