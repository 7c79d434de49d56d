package policy

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/goccy/go-yaml"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// expectToReadBack compares the policies themselves, and the warnings about their routes, since a document cannot show what it has dropped.
func expectToReadBack(t *testing.T, name string, p *Policy) {
	t.Helper()
	asYAML, _ := yaml.Marshal(p.Document())
	proxy := []*Door{Proxy}
	same := cmp.Options{
		cmp.Exporter(func(reflect.Type) bool { return true }), cmpopts.EquateEmpty(), cmpopts.EquateApprox(1e-13, 0),
		cmp.Comparer(func(a, b *time.Location) bool { return a.String() == b.String() }),
		cmp.Comparer(func(a, b Field) bool { return a.Name == b.Name }),
		cmp.Comparer(func(a, b *Door) bool { return a == b }),
		cmpopts.IgnoreFields(Policy{}, "Warnings", "ownRuleLines", "ownRouteLines", "setsUpGateway", "byName", "ruleIndex", "bypassIndex"),
		cmpopts.IgnoreFields(Fault{}, "Line"),
	}
	for _, written := range []string{asJSON(p), string(asYAML)} {
		again, err := Parse([]byte(written))
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if diff := cmp.Diff(p, again, same) + cmp.Diff(p.reviewRoutes(proxy), again.reviewRoutes(proxy), same); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

// eachValue calls visit with a way to replace each value beneath a decoded file, and puts the value back afterwards.
func eachValue(path string, value any, visit func(path string, value any, set func(any))) {
	switch parent := value.(type) {
	case map[string]any:
		for key, child := range parent {
			visit(path+"."+key, child, func(to any) { parent[key] = to })
			parent[key] = child
			eachValue(path+"."+key, child, visit)
		}
	case []any:
		for i, child := range parent {
			eachValue(fmt.Sprint(path, ".", i), child, visit)
		}
	}
}

func TestAPrintedPolicyReadsBackTheSameWithAnyKeyEmptied(t *testing.T) {
	text := readTestdata(t, "every-key.yaml")
	expectToReadBack(t, "unchanged", parse(t, text))
	var file any
	if err := yaml.Unmarshal([]byte(text), &file); err != nil {
		t.Fatal(err)
	}
	empties := map[reflect.Kind]any{reflect.Map: struct{}{}, reflect.Slice: []any{}, reflect.Bool: false, reflect.Uint64: 0, reflect.Float64: 0, reflect.String: "0"}
	eachValue("", file, func(path string, value any, set func(any)) {
		set(empties[reflect.TypeOf(value).Kind()])
		if p, err := Parse(must(json.Marshal(file))); err == nil {
			expectToReadBack(t, path, p)
		}
	})
}

func TestTheSampleHasEveryKeyOfADocument(t *testing.T) {
	text := readTestdata(t, "every-key.yaml")
	var walk func(reflect.Type)
	walk = func(of reflect.Type) {
		switch of.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			walk(of.Elem())
		case reflect.Struct:
			for field := range of.Fields() {
				key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
				if !strings.Contains(text, key+":") {
					t.Errorf("every-key.yaml lacks %s of %s", key, of)
				}
				if key != "" || field.Anonymous {
					walk(field.Type)
				}
			}
		}
	}
	walk(reflect.TypeFor[Document]())
}
