package spec

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/sublet/sublet/internal/suggest"
)

// maxSteps bounds the work that aliases can multiply.
const maxSteps = 200_000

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

// value is a node, and where it is. The node is nil once a fault in it has been complained of.
type value struct {
	node *yaml.Node
	// key is its path, such as needs.cpu.
	key string
}

func (v value) is(kind yaml.Kind) bool { return v.node != nil && v.node.Kind == kind }

func (v value) absent() bool { return v.node == nil || v.node.Tag == "!!null" }

// items are those of a list. Anything else counts as a list of one.
func (v value) items() []*yaml.Node {
	if v.is(yaml.SequenceNode) {
		return v.node.Content
	}
	return []*yaml.Node{v.node}
}

func (v value) line() int {
	if v.node == nil {
		return 1
	}
	return v.node.Line
}

// resolve looks through an alias.
func (r *reader) resolve(node *yaml.Node, key string) value {
	v := value{node, key}
	switch r.steps++; {
	case r.steps == maxSteps:
		r.wrong(v, "its aliases expand without end; write the values out")
		fallthrough
	case r.steps > maxSteps || node == nil:
		return value{nil, key}
	case node.Kind == yaml.AliasNode:
		return value{node.Alias, key}
	case strings.HasPrefix(node.Tag, "!") && !strings.HasPrefix(node.Tag, "!!"):
		r.wrong(v, "YAML reads %s as a tag; put quotes around the value", node.Tag)
	}
	return v
}

// text returns a scalar as it was typed.
func (r *reader) text(v value) (string, bool) {
	if v.is(yaml.ScalarNode) {
		return v.node.Value, true
	}
	if v.node != nil {
		r.wrong(v, "takes one value here, not a list or a map; "+
			"if it is text that holds a colon or brackets, put quotes around it")
	}
	return "", false
}

// texts reads a list of scalars. A single scalar counts as a list of one.
func (r *reader) texts(v value) (texts []string) {
	for _, item := range v.items() {
		if text, ok := r.text(r.resolve(item, v.key)); ok {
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
func (r *reader) pairs(v value, example string, depth int) (pairs []pair) {
	if !v.is(yaml.MappingNode) {
		r.wrong(v, "should be keys with values, such as %s", example)
		return nil
	}
	if depth > maxNesting {
		r.wrong(v, "merges itself; write the values out")
		r.steps = maxSteps
		return nil
	}
	var merged []pair
	lines := map[string]int{}
	for entry := range slices.Chunk(v.node.Content, 2) {
		if entry[0].Tag == "!!merge" {
			for _, item := range (value{node: entry[1]}).items() {
				if source := r.resolve(item, v.key); source.node != nil {
					merged = append(merged, r.pairs(source, example, depth+1)...)
				}
			}
			continue
		}
		at := r.resolve(entry[0], v.key)
		name, ok := r.text(at)
		if first := lines[name]; first > 0 && ok {
			r.wrong(at, "this is not valid YAML: mapping key %.80q already defined at line %d; keep one", name, first)
		}
		lines[name] = at.line()
		pairs = append(pairs, pair{name, at, r.resolve(entry[1], strings.TrimPrefix(v.key+"."+name, "."))})
	}
	for _, p := range merged {
		if lines[p.name] == 0 {
			pairs, lines[p.name] = append(pairs, p), p.at.line()
		}
	}
	return pairs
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

// pointer is scalar for a field that tells a value that was left out from zero.
func pointer[T any](r *reader, into **T, parse func(string) (T, error)) func(value) {
	return func(v value) {
		*into = new(T)
		scalar(r, *into, parse)(v)
	}
}
