package spec

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/token"

	"github.com/sublet/sublet/internal/suggest"
)

// maxSteps bounds the work that aliases can multiply.
const maxSteps = 200_000

var innerTab = regexp.MustCompile(`\S *\t[ \t]*\S`)

// reader gathers a file's problems, so that one run shows them all.
type reader struct {
	file     string
	problems []error
	steps    int
	// lines belongs to the definition being read.
	lines map[string]int
}

func (r *reader) complain(line int, format string, args ...any) {
	r.problems = append(r.problems, fmt.Errorf("%s:%d: %s", r.file, line, fmt.Sprintf(format, args...)))
}

// wrong complains of a value, by its key.
func (r *reader) wrong(v value, format string, args ...any) {
	r.complain(v.line(), "%s", strings.TrimPrefix(v.key+": "+fmt.Sprintf(format, args...), ": "))
}

// value is a node, and where it is.
type value struct {
	node ast.Node
	// key is its path, such as needs.cpu.
	key string
	// shift is the number of lines before its document.
	shift   int
	anchors map[string]ast.Node
}

func (v value) child(node ast.Node, key string) value { return value{node, key, v.shift, v.anchors} }

func (v value) line() int {
	if v.node == nil || v.node.GetToken() == nil {
		return v.shift + 1
	}
	return v.shift + v.node.GetToken().Position.Line
}

func (v value) absent() bool { return v.node == nil || v.node.Type() == ast.NullType }

func (r *reader) anchorsIn(root ast.Node, shift int) map[string]ast.Node {
	anchors := map[string]ast.Node{}
	for _, node := range ast.Filter(ast.AnchorType, root) {
		if anchor, ok := node.(*ast.AnchorNode); ok {
			name := anchor.Name.GetToken().Value
			if anchors[name] != nil {
				r.wrong(value{node: anchor, shift: shift}, "the anchor &%.80s is defined twice; give each its own name", name)
			}
			anchors[name] = anchor.Value
		}
	}
	return anchors
}

// resolve looks through tags, anchors and aliases.
func (r *reader) resolve(v value) value {
	for {
		if r.steps++; r.steps >= maxSteps {
			if r.steps == maxSteps {
				r.wrong(v, "its aliases expand without end; write the values out")
			}
			return v.child(nil, v.key)
		}
		switch node := v.node.(type) {
		case *ast.TagNode:
			if !strings.HasPrefix(node.Start.Value, "!!") {
				r.wrong(v, "YAML reads %s as a tag; put quotes around the value", node.Start.Value)
			}
			v.node = node.Value
		case *ast.AnchorNode:
			v.node = node.Value
		case *ast.AliasNode:
			name := node.Value.GetToken().Value
			if v.anchors[name] == nil {
				r.wrong(v, "YAML reads *%s as an alias, and this document has no such anchor; if it is text, put quotes around it", name)
			}
			v.node = v.anchors[name]
		default:
			return v
		}
	}
}

// text returns a scalar as it was typed.
func (r *reader) text(v value) (string, bool) {
	switch node := r.resolve(v).node.(type) {
	case nil:
		return "", false
	case *ast.StringNode:
		// The parser drops these.
		if node.Token.Type == token.StringType && innerTab.MatchString(node.Token.Origin) {
			r.wrong(v, "has a tab inside it; put quotes around it, or use a space")
		}
		return node.Value, true
	case *ast.LiteralNode:
		return node.Value.Value, true
	case *ast.NullNode:
		if typed := strings.TrimSpace(node.GetToken().Origin); node.GetToken().Type.String() == "Null" && typed != "" {
			return node.GetToken().Value, true
		}
		return "", true
	case ast.ScalarNode:
		return node.GetToken().Value, true
	}
	r.wrong(v, "takes one value here, not a list or a map; if it is text that holds a colon or brackets, put quotes around it")
	return "", false
}

// texts reads a list of scalars. A single scalar counts as a list of one.
func (r *reader) texts(v value) []string {
	items := []ast.Node{v.node}
	if list, ok := v.node.(*ast.SequenceNode); ok {
		items = list.Values
	}
	var texts []string
	for _, item := range items {
		if text, ok := r.text(v.child(item, v.key)); ok {
			texts = append(texts, text)
		}
	}
	return texts
}

type pair struct {
	name string
	// at is the key's own node.
	at, value value
}

// pairs reads a map. Keys merged in with << yield to the map's own.
func (r *reader) pairs(v value, example string, depth int) []pair {
	var entries []*ast.MappingValueNode
	switch node := v.node.(type) {
	case *ast.MappingNode:
		entries = node.Values
	case *ast.MappingValueNode:
		entries = append(entries, node)
	default:
		r.wrong(v, "should be keys with values, such as %s", example)
	}
	var own, merged []pair
	for _, entry := range entries {
		if !entry.Key.IsMergeKey() {
			at := v.child(entry.Key, v.key)
			name, _ := r.text(at)
			own = append(own, pair{name, at, r.resolve(v.child(entry.Value, strings.TrimPrefix(v.key+"."+name, ".")))})
			continue
		}
		if depth > maxNesting {
			r.wrong(v, "merges itself; write the values out")
			r.steps = maxSteps
			return nil
		}
		sources := []ast.Node{entry.Value}
		if list, ok := entry.Value.(*ast.SequenceNode); ok {
			sources = list.Values
		}
		for _, source := range sources {
			if source := r.resolve(v.child(source, v.key)); source.node != nil {
				merged = append(merged, r.pairs(source, example, depth+1)...)
			}
		}
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(append(own, merged...), func(p pair) bool {
		repeated := seen[p.name]
		seen[p.name] = true
		return repeated
	})
}

// keys says how to read each key of a map.
type keys map[string]func(value)

// read refuses unknown keys, and treats a key with no value as left out.
func (r *reader) read(v value, example string, known keys) {
	for _, p := range r.pairs(v, example, 0) {
		switch read := known[p.name]; {
		case read == nil:
			r.wrong(p.at, "unknown key %.80q; %s", p.name, r.keyHint(v, p.name, known))
		case !p.value.absent():
			r.lines[p.value.key] = p.at.line()
			read(p.value)
		}
	}
}

func (r *reader) keyHint(parent value, name string, known keys) string {
	if holder := nested[name]; holder != "" && parent.key == "" {
		return fmt.Sprintf("it belongs under %s, as in %s: {%s: …}", holder, holder, name)
	}
	return suggest.Hint(name, "keys", slices.Collect(maps.Keys(known)))
}

// scalar makes a key's reader from a parser of its text.
func scalar[T any](r *reader, into *T, parse func(string) (T, error)) func(value) {
	return func(v value) {
		text, ok := r.text(v)
		if !ok {
			return
		}
		parsed, err := parse(strings.TrimSpace(text))
		if *into = parsed; err != nil {
			r.wrong(v, "%v", err)
		}
	}
}
