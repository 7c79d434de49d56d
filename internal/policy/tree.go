package policy

import (
	"errors"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/parser"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// shape says which kind of YAML value a node is.
type shape uint8

const (
	absent shape = iota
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

// entry is one key of a mapping, with its value.
type entry struct {
	key   string
	line  int
	value *node
}

// YAMLText returns a file, however an editor saved it, as the text that the YAML parser expects.
func YAMLText(data []byte) string {
	text, _, _ := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(data)) // Bad bytes become U+FFFD.
	// Text pasted from a web page is often indented with no-break spaces.
	return strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ").Replace(text)
}

// readTree parses YAML and resolves its anchors. It returns nil after a syntax error.
func (r *fileReader) readTree(data []byte) *node {
	text := YAMLText(data)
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
		if root.shape == absent {
			root = body
		} else if body.shape != absent {
			r.faultAt(body.line, "a second YAML document starts here; a policy is one")
		}
	}
	return root
}

// quoteStarsAdvice explains a common mistake: YAML reads an unquoted *name as a reference to an anchor.
const quoteStarsAdvice = `; a value that starts with * needs quotes, as in "*"`

func syntaxHint(text string, line int) string {
	lines := strings.Split(text, "\n")
	switch source := lines[min(max(line, 1), len(lines))-1]; {
	case strings.Contains(source, "\t"):
		return "; indent with spaces, not tabs"
	case strings.Contains(source, " *"), strings.Contains(source, "[*"):
		return quoteStarsAdvice
	}
	return ""
}

// convert turns the library's syntax tree into nodes. An absent value is given the line of its parent.
func (r *fileReader) convert(source ast.Node, line int, anchors map[string]*node) *node {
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
		r.faultAt(n.line, "no anchor is named %q%s", name, quoteStarsAdvice)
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

// convertMapping also merges in the mappings under a "<<" key. The mapping's own keys win over theirs.
func (r *fileReader) convertMapping(n *node, source ast.MapNode, anchors map[string]*node) {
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
	present := map[string]bool{}
	for _, own := range n.entries {
		present[own.key] = true
	}
	for _, inherited := range merged {
		if !present[inherited.key] {
			present[inherited.key] = true
			n.entries = append(n.entries, inherited)
		}
	}
}

// asList returns the items of a list. A single value counts as a list of one.
func (n *node) asList() []*node {
	if n.shape == list || n.shape == absent {
		return n.items
	}
	return []*node{n}
}
