package envoy

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"

	"github.com/weir/weir/internal/policy"
)

// File is a configuration file of Envoy's rate-limit service.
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
	DetailedMetric scalar `yaml:"detailed_metric"`
	ValueToMetric  scalar `yaml:"value_to_metric"`
	QuotaMode      scalar `yaml:"quota_mode"`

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

// readDomains reads each YAML document of a file. An unknown key is an error, as it is for Envoy.
func readDomains(file File) ([]domainConfig, error) {
	decoder := yaml.NewDecoder(strings.NewReader(policy.YAMLText(file.Text)), yaml.Strict())
	var domains []domainConfig
	for {
		var domain domainConfig
		err := decoder.Decode(&domain)
		if errors.Is(err, io.EOF) && len(domains) > 0 {
			return domains, nil
		}
		if wrong, ok := errors.AsType[yaml.Error](err); ok && wrong.GetToken() != nil {
			return nil, fmt.Errorf("%s:%d: %s", file.Name, wrong.GetToken().Position.Line, wrong.GetMessage())
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, fmt.Errorf("%s: %w", file.Name, err)
		}
		if domain.Domain.text == "" {
			return nil, fmt.Errorf("%s:1: has no domain", file.Name)
		}
		if err := setFile(domain.Descriptors, file.Name, domain.Domain.line); err != nil {
			return nil, err
		}
		domains = append(domains, domain)
	}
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
