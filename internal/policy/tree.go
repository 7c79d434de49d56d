package policy

import (
	"errors"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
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
	// merged says that the entry came from another mapping, through "<<".
	merged bool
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
	file, err := parser.Parse(splitLongMappings(lexer.Tokenize(text)), 0, parser.AllowDuplicateMapKey())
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

// splitLongMappings repeats the key of a long block mapping, such as "tenants:", after every few of its entries,
// because the library takes time by the square of a mapping's length. [fileReader.convertMapping] joins the parts.
func splitLongMappings(tokens token.Tokens) (split token.Tokens) {
	const entriesPerPart = 256
	type openKey struct{ at, entries int }
	var open []openKey // The keys whose values hold the present token, outermost first.
	tokens = slices.DeleteFunc(tokens, func(t *token.Token) bool { return t.Type == token.CommentType })
	column := func(at int) int { return tokens[at].Position.Column }
	beginsEntry := func(at int) bool {
		line := tokens[at].Position.Line
		return at+1 < len(tokens) && tokens[at+1].Type == token.MappingValueType && tokens[at+1].Position.Line == line &&
			(at == 0 || tokens[at-1].Position.Line < line)
	}
	brackets := 0
	for at, t := range tokens {
		switch {
		case t.Type == token.MappingStartType, t.Type == token.SequenceStartType:
			brackets++
		case t.Type == token.MappingEndType, t.Type == token.SequenceEndType:
			brackets--
		case brackets == 0 && beginsEntry(at):
			for len(open) > 0 && column(open[len(open)-1].at) >= column(at) {
				open = open[:len(open)-1]
			}
			if len(open) > 0 {
				parent := &open[len(open)-1]
				// Only a mapping that follows its key directly is split, and not one in a list or under an anchor.
				if first := parent.at + 2; beginsEntry(first) && column(first) == column(at) {
					if parent.entries++; parent.entries%entriesPerPart == 0 {
						split = append(split, tokens[parent.at:first]...)
					}
				}
			}
			open = append(open, openKey{at: at})
		}
		split = append(split, t)
	}
	return split
}

// quoteStarsAdvice explains a common mistake: YAML reads an unquoted *name as a reference to an anchor.
const quoteStarsAdvice = `; a value that starts with * needs quotes, as in "*"`

func syntaxHint(text string, line int) string {
	lines := strings.Split(text, "\n")
	switch source := lines[min(max(line, 1), len(lines))-1]; {
	case strings.Contains(source, "\t"):
		return "; indent with spaces, not tabs"
	case strings.HasPrefix(source, "```"):
		return "; remove the lines of ``` that were copied from a page"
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
	var previous *token.Token
	joined := map[*node]bool{}
	for pairs := source.MapRange(); pairs.Next(); previous = pairs.Key().GetToken() {
		key := pairs.Key().GetToken()
		value := r.convert(pairs.Value(), key.Position.Line, anchors)
		switch {
		case pairs.Key().IsMergeKey():
			for _, other := range value.asList() {
				for _, inherited := range other.entries {
					inherited.merged = true
					n.entries = append(n.entries, inherited)
				}
			}
		case key == previous: // This is a further part of a mapping that was split.
			whole := n.entries[len(n.entries)-1].value
			whole.entries, joined[whole] = append(whole.entries, value.entries...), true
		default:
			n.entries = append(n.entries, entry{key: strings.TrimSpace(key.Value), line: key.Position.Line, value: value})
		}
	}
	n.dropOverridden()
	for whole := range joined {
		whole.dropOverridden()
	}
}

// dropOverridden removes each merged entry whose key the mapping has of its own, or from an earlier merge.
func (n *node) dropOverridden() {
	present := map[string]bool{}
	for _, e := range n.entries {
		present[e.key] = present[e.key] || !e.merged
	}
	n.entries = slices.DeleteFunc(n.entries, func(e entry) bool {
		overridden := e.merged && present[e.key]
		present[e.key] = true
		return overridden
	})
}

// asList returns the items of a list. A single value counts as a list of one.
func (n *node) asList() []*node {
	if n.shape == list || n.shape == absent {
		return n.items
	}
	return []*node{n}
}
