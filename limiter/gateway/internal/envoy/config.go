package envoy

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/suggest"
)

// File is a configuration file of Envoy's rate-limit service, or a Kubernetes manifest that holds some.
type File struct {
	Name string
	Text []byte
}

type domainConfig struct {
	Domain      scalar              `yaml:"domain"`
	Descriptors []*descriptorConfig `yaml:"descriptors"`
}

type descriptorConfig struct {
	Key            scalar              `yaml:"key"`
	Value          scalar              `yaml:"value"`
	RateLimit      *limitConfig        `yaml:"rate_limit"`
	Descriptors    []*descriptorConfig `yaml:"descriptors"`
	ShadowMode     scalar              `yaml:"shadow_mode"`
	ShareThreshold scalar              `yaml:"share_threshold"`
	// These have no counterpart in a policy.
	DetailedMetric scalar   `yaml:"detailed_metric"`
	ValueToMetric  scalar   `yaml:"value_to_metric"`
	QuotaMode      scalar   `yaml:"quota_mode"`
	Metadata       ast.Node `yaml:"metadata"`

	file string
}

type limitConfig struct {
	Name            scalar `yaml:"name"`
	Unit            scalar `yaml:"unit"`
	UnitMultiplier  scalar `yaml:"unit_multiplier"`
	RequestsPerUnit scalar `yaml:"requests_per_unit"`
	Unlimited       scalar `yaml:"unlimited"`
	Replaces        []struct {
		Name scalar `yaml:"name"`
	} `yaml:"replaces"`
}

// scalar is a value with its line. It stays text, so that a value such as 007 or 1.10 keeps its spelling.
type scalar struct {
	text string
	line int
}

// UnmarshalYAML implements [yaml.NodeUnmarshaler].
func (s *scalar) UnmarshalYAML(node ast.Node) error {
	s.line = node.GetToken().Position.Line
	switch node := node.(type) {
	case *ast.NullNode:
	case *ast.AnchorNode:
		return s.UnmarshalYAML(node.Value)
	case *ast.TagNode:
		return s.UnmarshalYAML(node.Value)
	case *ast.LiteralNode:
		s.text = node.Value.Value
	case *ast.AliasNode, *ast.SequenceNode, ast.MapNode:
		return &yaml.SyntaxError{Message: "must be a single value", Token: node.GetToken()}
	default:
		s.text = node.GetToken().Value
	}
	return nil
}

// isTrue reads a boolean of YAML 1.1, which Envoy's service uses.
func (s scalar) isTrue() bool {
	switch strings.ToLower(s.text) {
	case "true", "yes", "on", "y":
		return true
	}
	return false
}

// knownKeys are those that Envoy's service accepts. It takes each at any depth, and ignores one that is out
// of place. "<<" is YAML's own.
var knownKeys = []string{
	"domain", "descriptors", "key", "value", "rate_limit", "shadow_mode", "share_threshold", "detailed_metric", "value_to_metric",
	"quota_mode", "metadata", "name", "unit", "unit_multiplier", "requests_per_unit", "unlimited", "replaces", "<<",
}

// keyChecker finds the first key that is not known.
type keyChecker struct{ unknown *token.Token }

// Visit implements [ast.Visitor].
func (c *keyChecker) Visit(node ast.Node) ast.Visitor {
	member, isMember := node.(*ast.MappingValueNode)
	if !isMember {
		return c
	}
	key := member.Key.GetToken()
	if c.unknown == nil && !slices.Contains(knownKeys, key.Value) {
		c.unknown = key
	}
	if key.Value == "metadata" { // It may hold anything.
		return nil
	}
	return c
}

// manifest is a Kubernetes object. Its Kind is empty for any other document.
type manifest struct {
	Kind  string              `yaml:"kind"`
	Data  map[string]ast.Node `yaml:"data"`
	Items []manifest          `yaml:"items"`
}

var hasDomain = regexp.MustCompile(`(?m)(^|[{,])\s*["']?domain["']?\s*:`)

// configFiles returns the entries of a ConfigMap, or of a list of them, that configure a domain.
func (m manifest) configFiles(outer string) (files []File) {
	for _, item := range m.Items {
		files = append(files, item.configFiles(outer)...)
	}
	for _, key := range slices.Sorted(maps.Keys(m.Data)) {
		var entry scalar
		if m.Kind != "ConfigMap" || m.Data[key] == nil || entry.UnmarshalYAML(m.Data[key]) != nil || !hasDomain.MatchString(entry.text) {
			continue
		}
		if _, isBlock := m.Data[key].(*ast.LiteralNode); isBlock { // Blank lines give its lines their numbers in the outer file.
			files = append(files, File{outer, []byte(strings.Repeat("\n", entry.line) + entry.text)})
		} else {
			files = append(files, File{outer + "[" + key + "]", []byte(entry.text)})
		}
	}
	return files
}

// readDomains reads each YAML document of a file, which is a domain or a Kubernetes object.
func readDomains(file File) ([]domainConfig, error) {
	parsed, err := parser.ParseBytes([]byte(policy.YAMLText(file.Text)), 0, parser.AllowDuplicateMapKey())
	if err != nil {
		return nil, file.withLine(err)
	}
	var domains []domainConfig
	for _, document := range parsed.Docs {
		if document.Body == nil || document.Body.Type() == ast.DirectiveType {
			continue
		}
		found, err := readDocument(file, document.Body)
		if err != nil {
			return nil, err
		}
		domains = append(domains, found...)
	}
	if len(domains) == 0 {
		return nil, fmt.Errorf("%s:1: has no domain", file.Name)
	}
	return domains, nil
}

func readDocument(file File, body ast.Node) (domains []domainConfig, err error) {
	var object manifest
	if yaml.NodeToValue(body, &object) == nil && object.Kind != "" {
		for _, inner := range object.configFiles(file.Name) {
			found, err := readDomains(inner)
			if err != nil {
				return nil, err
			}
			domains = append(domains, found...)
		}
		return domains, nil
	}
	var keys keyChecker
	if ast.Walk(&keys, body); keys.unknown != nil {
		key := keys.unknown
		return nil, fmt.Errorf("%s:%d: unknown field %q%s", file.Name, key.Position.Line, key.Value, suggest.Hint(key.Value, knownKeys))
	}
	var domain domainConfig
	if err := yaml.NodeToValue(body, &domain, yaml.AllowDuplicateMapKey()); err != nil {
		return nil, file.withLine(err)
	}
	if domain.Domain.text == "" {
		return nil, fmt.Errorf("%s:%d: has no domain", file.Name, body.GetToken().Position.Line)
	}
	return []domainConfig{domain}, setFile(domain.Descriptors, file.Name, domain.Domain.line)
}

func (f File) withLine(err error) error {
	if wrong, ok := errors.AsType[yaml.Error](err); ok && wrong.GetToken() != nil {
		return fmt.Errorf("%s:%d: %s", f.Name, wrong.GetToken().Position.Line, wrong.GetMessage())
	}
	return fmt.Errorf("%s: %w", f.Name, err)
}

// setFile also makes sure that each descriptor has a key. The line is that of their parent.
func setFile(descriptors []*descriptorConfig, file string, line int) error {
	for _, d := range descriptors {
		if d == nil {
			return fmt.Errorf("%s:%d: a descriptor beneath this line is empty", file, line)
		}
		if d.Key.text == "" {
			return fmt.Errorf("%s:%d: a descriptor has no key", file, max(line, d.Key.line, d.Value.line))
		}
		d.file = file
		if err := setFile(d.Descriptors, file, d.Key.line); err != nil {
			return err
		}
	}
	return nil
}
