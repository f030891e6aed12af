// Package spec reads the YAML and JSON files that users apply.
//
// It reads the syntax tree and not decoded values, so that a word such as no or 010 reaches
// the program as typed, and every complaint can name its line.
package spec

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// MaxFileBytes keeps a whole file's definitions within one request.
	MaxFileBytes = 512 << 10
	maxNesting   = 64
	maxProblems  = 10
)

// File is a file's definitions, in order.
type File struct {
	Name        string
	Definitions []*Definition
}

// Definition is one program or task as written.
type Definition struct {
	*pb.Definition
	// Ship is the directory to ship, relative to the file, or "".
	Ship string
	Each []Each
	// lines has each key's line, by its path; "" has the document's.
	lines map[string]int
}

// Line returns the line of a key or, if it was not written, of what would hold it.
func (d *Definition) Line(key string) int {
	for {
		if line, ok := d.lines[key]; ok || key == "" {
			return line
		}
		key = key[:max(0, strings.LastIndexByte(key, '.'))]
	}
}

// Errorf makes an error that starts with the place of a definition's key.
func (f *File) Errorf(d *Definition, key, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %w", f.Name, d.Line(key), fmt.Errorf(format, args...))
}

// Parse reads a file whole, or says what is wrong with it.
func Parse(name string, data []byte) (*File, error) {
	text, err := decode(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	file, r := &File{Name: name}, &reader{file: name}
	for _, node := range r.documents(text) {
		before := len(r.problems)
		def := r.definition(node)
		if file.Definitions = append(file.Definitions, def); len(r.problems) > before {
			continue
		}
		// The keyspace of one that names none is not known until it is applied.
		trial := proto.CloneOf(def.Definition)
		trial.Program.Keyspace = cmp.Or(trial.GetProgram().GetKeyspace(), fleet.Admin)
		_, err := fleet.Complete(trial)
		if field, ok := errors.AsType[*fleet.FieldError](err); ok {
			r.complain(def.Line(field.Key), "%v", field)
		} else if err != nil {
			r.complain(def.Line(""), "%v", err)
		}
	}
	switch {
	case len(r.problems) > 0:
		return nil, errors.Join(r.problems[:min(len(r.problems), maxProblems)]...)
	case len(file.Definitions) == 0:
		return nil, fmt.Errorf("%s defines nothing; a definition needs at least kind, name and command", name)
	case len(file.Definitions) > fleet.MaxDefinitions:
		return nil, fmt.Errorf("%s defines %d things, and the limit is %d; split it", name, len(file.Definitions), fleet.MaxDefinitions)
	}
	return file, nil
}

func decode(data []byte) (string, error) {
	if len(data) > MaxFileBytes {
		return "", fmt.Errorf("it is over %s, which is too large for a definition; check that it is the right file", units.Size(MaxFileBytes))
	}
	return Text(data)
}

// Text gives UTF-8 with plain line ends, from whatever an editor saved.
func Text(data []byte) (string, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), data)
	if err != nil || !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return "", errors.New("it is not UTF-8 text; save it as UTF-8")
	}
	// Files that were joined have a byte-order mark at each seam.
	return strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(string(data)), nil
}

var (
	separator = regexp.MustCompile(`^(---|\.\.\.)(\s|$)`)
	// Unquoted in a [list], the braces of ${…} are YAML's own.
	bareVariable = regexp.MustCompile(`[\[,][^"'\[\],]*\$\{`)
)

// documents returns the file's top-level values. A list at the top, as JSON would have, holds several.
// It parts the documents itself, since the parser drops those that follow an empty one.
func (r *reader) documents(text string) []value {
	var values []value
	lines := strings.SplitAfter(text, "\n")
	for end := 0; end < len(lines); {
		start := end
		for end++; end < len(lines) && !separator.MatchString(lines[end]); {
			end++
		}
		lines[start] = separator.ReplaceAllString(lines[start], "   $2")
		if strings.HasPrefix(lines[start], "%YAML") {
			continue
		}
		for _, node := range r.parse(lines[start:end], start) {
			top := r.resolve(value{node: node, shift: start, anchors: r.anchorsIn(node, start)})
			if list, ok := top.node.(*ast.SequenceNode); ok {
				for _, item := range list.Values {
					values = append(values, top.child(item, ""))
				}
			} else if !top.absent() {
				values = append(values, top)
			}
		}
	}
	return values
}

func (r *reader) parse(lines []string, shift int) (nodes []ast.Node) {
	tokens := lexer.Tokenize(strings.Join(lines, ""))
	if nesting(tokens) > maxNesting {
		r.complain(shift+1, "brackets are nested more than %d deep; is it the right file?", maxNesting)
		return nil
	}
	file, err := parser.Parse(tokens, 0)
	if err != nil {
		line, message := 1, err.Error()
		if syntax, ok := errors.AsType[yaml.Error](err); ok && syntax.GetToken() != nil {
			line, message = min(max(syntax.GetToken().Position.Line, 1), len(lines)), syntax.GetMessage()
		}
		r.complain(shift+line, "this is not valid YAML: %s; %s", message, syntaxHint(lines[line-1]))
		return nil
	}
	for _, doc := range file.Docs {
		if doc.Body != nil {
			nodes = append(nodes, doc.Body)
		}
	}
	return nodes
}

func nesting(tokens token.Tokens) (deepest int) {
	depth := 0
	for _, t := range tokens {
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			depth++
		case token.SequenceEndType, token.MappingEndType:
			depth = max(depth-1, 0)
		}
		deepest = max(deepest, depth)
	}
	return deepest
}

func syntaxHint(line string) string {
	switch {
	case bareVariable.MatchString(line):
		return `inside [ ], put quotes around an argument with ${…}`
	case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
		return "indent with spaces, not tabs"
	case strings.HasPrefix(line, "```"):
		return "remove the Markdown fence around it"
	case strings.HasPrefix(strings.TrimSpace(line), "//"):
		return "start a comment with #"
	case strings.ContainsRune(line, '\u00a0'):
		return "the line has a no-break space, as text copied from a page does; type a plain one"
	}
	return "check the indentation, quotes and brackets there"
}
