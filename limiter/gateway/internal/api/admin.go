package api

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"strings"

	strict "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/google/jsonschema-go/jsonschema"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

const (
	adminPath = "/v1/admin/"
	// defaultActor is the "by" of an act that names nobody.
	defaultActor = "admin-api"
)

// adminRequests returns the lines of the table that HTTP can carry.
func adminRequests() (specs []*admin.Spec) {
	for _, spec := range admin.Table() {
		if !spec.InParts {
			specs = append(specs, spec)
		}
	}
	return specs
}

// withActor returns the body of an act with a "by", so that its audit record names someone.
func withActor(body []byte) ([]byte, error) {
	fields, err := rpc.Decode[map[string]jsontext.Value](body)
	if err != nil {
		return nil, err
	}
	if fields == nil {
		fields = map[string]jsontext.Value{}
	}
	if by := string(fields["by"]); by == "" || by == `""` || by == "null" {
		fields["by"] = jsontext.Value(`"` + defaultActor + `"`)
	}
	return strict.Marshal(fields, strict.Deterministic(true))
}

type object = map[string]any

// withAdminRoutes adds the operators' requests to an OpenAPI document, with schemas made from their Go types.
func withAdminRoutes(text []byte) ([]byte, error) {
	var document struct {
		OpenAPI    string            `json:"openapi"`
		Info       object            `json:"info"`
		Security   []object          `json:"security"`
		Paths      object            `json:"paths"`
		Components map[string]object `json:"components"`
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields() // A section that is not listed above would be lost.
	if err := decoder.Decode(&document); err != nil {
		return nil, err
	}
	document.Components["securitySchemes"]["adminToken"] = object{"type": "http", "scheme": "bearer", "description": "The value of --admin-token."}
	for _, spec := range adminRequests() {
		operation, err := describe(spec)
		if err != nil {
			return nil, fmt.Errorf("describe %s: %w", spec.Subject, err)
		}
		document.Paths[pathOf(spec.Subject)] = object{"post": operation}
	}
	return json.MarshalIndent(document, "", "  ")
}

// ownEncodings describes the types whose JSON does not follow from their fields.
var ownEncodings = map[reflect.Type]*jsonschema.Schema{
	reflect.TypeFor[json.RawMessage]():       {Type: "object"},
	reflect.TypeFor[subjects.Decision]():     {Type: "object", Ref: "#/components/schemas/Decision"},
	reflect.TypeFor[policy.Amount]():         {Types: []string{"integer", "string"}},
	reflect.TypeFor[policy.LimitDocument]():  {Types: []string{"string", "object"}},
	reflect.TypeFor[policy.ConditionsList](): {Types: []string{"object", "array"}},
}

// describe returns a request's operation in OpenAPI.
func describe(spec *admin.Spec) (object, error) {
	options := &jsonschema.ForOptions{TypeSchemas: ownEncodings}
	request, err := jsonschema.ForType(spec.In, options)
	if err != nil {
		return nil, err
	}
	for _, field := range request.Properties {
		field.Required = nil // A reset's check needs no resource.
	}
	reply, err := jsonschema.ForType(spec.Out, options)
	if err != nil {
		return nil, err
	}
	allowMoreFields(reply)

	description := "The " + strings.Join(spec.Roles, " or ") + " role answers."
	for _, note := range []struct {
		applies bool
		text    string
	}{
		{spec.EveryReplica, " The reply is that of the first replica to answer."},
		{spec.Paged, " While the reply has next, send that as after for the rest."},
		{spec.Changes, " This is audited, with by and reason."},
	} {
		if note.applies {
			description += note.text
		}
	}
	content := func(schema *jsonschema.Schema) object { return object{"application/json": object{"schema": schema}} }
	responses := object{"200": object{"description": "The reply.", "content": content(reply)}}
	for status, name := range map[int]string{
		http.StatusBadRequest: "BadRequest", http.StatusUnauthorized: "Unauthorized", http.StatusNotFound: "UnknownID",
		http.StatusRequestEntityTooLarge: "TooLarge", http.StatusTooManyRequests: "QueueFull", http.StatusServiceUnavailable: "Unavailable",
	} {
		responses[fmt.Sprint(status)] = object{"$ref": "#/components/responses/" + name}
	}
	id := "admin"
	for word := range strings.SplitSeq(spec.Name, ".") {
		id += strings.ToUpper(word[:1]) + word[1:]
	}
	return object{
		"operationId": id, "summary": spec.Sentence, "description": description, "tags": []string{"admin"},
		"security":    []object{{"adminToken": []string{}}},
		"requestBody": object{"required": len(request.Required) > 0, "content": content(request)}, "responses": responses,
	}, nil
}

// allowMoreFields keeps a generated client working when a later release adds a field to a reply.
func allowMoreFields(schema *jsonschema.Schema) {
	if schema == nil {
		return
	}
	if more := schema.AdditionalProperties; more != nil && more.Not != nil {
		schema.AdditionalProperties = nil
	}
	allowMoreFields(schema.AdditionalProperties)
	allowMoreFields(schema.Items)
	for _, field := range schema.Properties {
		allowMoreFields(field)
	}
}
