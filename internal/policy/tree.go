package policy

import (
	"errors"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/parser"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

type shape uint8

const (
	nothing shape = iota
	scalar
	list
	mapping
)

// node is a YAML value with its line. Scalars stay text, so that a tenant named 007 or "no" keeps
// its name.
type node struct {
	line    int
	shape   shape
	text    string
	items   []*node
	entries []entry
}

type entry struct {
	key   string
	line  int
	value *node
}

// readTree parses YAML and resolves its anchors. It returns nil after a syntax error.
func (r *reading) readTree(data []byte) *node {
	text, _, _ := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(data)) // Bad bytes become U+FFFD.
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ").Replace(text)
	file, err := parser.ParseBytes([]byte(text), 0, parser.AllowDuplicateMapKey())
	if err != nil {
		line, message := 1, err.Error()
		if syntax, ok := errors.AsType[yaml.Error](err); ok && syntax.GetToken() != nil {
			line, message = syntax.GetToken().Position.Line, syntax.GetMessage()
		}
		r.faultAt(line, "not valid YAML: %s%s", message, syntaxHint(text, line))
		return nil
	}
	root := &node{line: 1}
	for _, document := range file.Docs {
		if _, directive := document.Body.(*ast.DirectiveNode); directive {
			continue
		}
		body := r.convert(document.Body, 1, map[string]*node{})
		if root.shape == nothing {
			root = body
		} else if body.shape != nothing {
			r.faultAt(body.line, "a second YAML document starts here; a policy is one")
		}
	}
	return root
}

const quoteStars = `; a value that starts with * needs quotes, as in "*"`

func syntaxHint(text string, line int) string {
	lines := strings.Split(text, "\n")
	switch source := lines[min(max(line, 1), len(lines))-1]; {
	case strings.Contains(source, "\t"):
		return "; indent with spaces, not tabs"
	case strings.Contains(source, " *"), strings.Contains(source, "[*"):
		return quoteStars
	}
	return ""
}

func (r *reading) convert(source ast.Node, line int, anchors map[string]*node) *node {
	if source == nil || source.GetToken() == nil {
		return &node{line: line}
	}
	n := &node{line: source.GetToken().Position.Line}
	switch source := source.(type) {
	case *ast.NullNode, *ast.CommentGroupNode:
		n.line = line
	case *ast.TagNode:
		return r.convert(source.Value, line, anchors)
	case *ast.AnchorNode:
		n = r.convert(source.Value, line, anchors)
		anchors[source.Name.GetToken().Value] = n
	case *ast.AliasNode:
		name := source.Value.GetToken().Value
		if anchored, ok := anchors[name]; ok {
			return anchored
		}
		r.faultAt(n.line, "no anchor is named %q%s", name, quoteStars)
	case *ast.SequenceNode:
		n.shape = list
		for _, item := range source.Values {
			n.items = append(n.items, r.convert(item, n.line, anchors))
		}
	case ast.MapNode:
		r.convertMapping(n, source, anchors)
	case *ast.LiteralNode:
		n.shape, n.text = scalar, strings.TrimSpace(source.Value.Value)
	default:
		n.shape, n.text = scalar, strings.TrimSpace(source.GetToken().Value)
	}
	return n
}

func (r *reading) convertMapping(n *node, source ast.MapNode, anchors map[string]*node) {
	n.shape = mapping
	var merged []entry
	for pairs := source.MapRange(); pairs.Next(); {
		key := pairs.Key().GetToken()
		value := r.convert(pairs.Value(), key.Position.Line, anchors)
		if !pairs.Key().IsMergeKey() {
			n.entries = append(n.entries, entry{strings.TrimSpace(key.Value), key.Position.Line, value})
			continue
		}
		for _, other := range value.asList() {
			merged = append(merged, other.entries...)
		}
	}
	for _, inherited := range merged {
		if !slices.ContainsFunc(n.entries, func(own entry) bool { return own.key == inherited.key }) {
			n.entries = append(n.entries, inherited)
		}
	}
}

// asList takes a lone value for a list of one.
func (n *node) asList() []*node {
	if n.shape == list || n.shape == nothing {
		return n.items
	}
	return []*node{n}
}
