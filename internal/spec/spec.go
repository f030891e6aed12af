// Package spec reads the YAML and JSON files that users apply.
//
// It reads YAML's nodes and not decoded values, so that a word such as no or 010 reaches
// the program as typed, and every complaint can name its line.
package spec

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/definition"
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
	// These name its layers, as they were written.
	Environment, Image, ImageSecret string
	Data                            []string
	// StepEnvironments has those that steps name for themselves, by the step's index.
	StepEnvironments map[int]string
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
		if def.Image != "" {
			trial = WithSomeCommand(trial)
		}
		_, err := definition.Complete(trial)
		if field, ok := errors.AsType[*definition.FieldError](err); ok {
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
	case len(file.Definitions) > definition.MaxDefinitions:
		return nil, fmt.Errorf("%s defines %d things, and the limit is %d; split it",
			name, len(file.Definitions), definition.MaxDefinitions)
	}
	return file, nil
}

// WithSomeCommand returns a copy of a definition that can be checked before its image has given it a command.
func WithSomeCommand(def *pb.Definition) *pb.Definition {
	def = proto.CloneOf(def)
	named := func(step *pb.Step) bool { return step.GetName() != "" || len(step.GetCommand()) > 0 }
	if len(def.GetSpec().GetCommand()) == 0 && !slices.ContainsFunc(def.GetRecipe().GetSteps(), named) {
		def.Spec.Command = []string{"true"}
	}
	return def
}

func decode(data []byte) (string, error) {
	if len(data) > MaxFileBytes {
		return "", fmt.Errorf("it is over %s, which is too large for a definition; check that it is the right file",
			units.Size(MaxFileBytes))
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
	// Unquoted in a [list], the braces of ${…} are YAML's own.
	bareVariable = regexp.MustCompile(`[\[,][^"'\[\],]*\$\{`)
	// The library takes only version 1.1, which differs in nothing that is read here.
	versionLine = regexp.MustCompile(`(?m)^%YAML .*`)
	// escapePair also matches an escaped backslash, so that what follows one is not taken for an escape.
	escapePair = regexp.MustCompile(`(?i)\\\\|\\ud[89ab]..\\ud[c-f]..`)
)

// documents returns the file's top-level values. A list at the top, as JSON would have, holds several.
func (r *reader) documents(text string) (values []value) {
	if json.Valid([]byte(text)) {
		text = escapePair.ReplaceAllStringFunc(text, joinEscapes)
	}
	for decoder := yaml.NewDecoder(strings.NewReader(versionLine.ReplaceAllString(text, ""))); ; {
		var doc yaml.Node
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return values
		} else if err != nil {
			r.invalid(strings.Split(text, "\n"), err)
			return values
		}
		for _, node := range doc.Content {
			if top := (value{node: node}); !top.absent() {
				for _, item := range top.items() {
					values = append(values, r.resolve(item, ""))
				}
			}
		}
	}
}

// joinEscapes gives YAML's one escape for a character that JSON writes as two.
func joinEscapes(escapes string) string {
	var char string
	_ = json.Unmarshal([]byte(`"`+escapes+`"`), &char) // It is part of valid JSON.
	return strings.Trim(strconv.QuoteToASCII(char), `"`)
}

// invalid blames the line at which the parser gave up or, if one has a known slip, one just before it.
func (r *reader) invalid(lines []string, err error) {
	line, message := 1, err.Error()
	if fault, ok := errors.AsType[*yaml.LoadError](err); ok {
		line, message = min(max(fault.Mark.Line, 1), len(lines)), fault.Message
	}
	var hint string
	for at := line; at > max(line-3, 0) && hint == ""; at-- {
		if hint = syntaxHint(lines[at-1]); hint != "" {
			line = at
		}
	}
	if strings.HasPrefix(message, "unknown anchor") {
		hint = "YAML reads a word that starts with * as an alias; if it is text, put quotes around it"
	}
	hint = cmp.Or(hint, "check the indentation, quotes and brackets there")
	r.complain(line, "this is not valid YAML: %s; %s", message, hint)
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
	return ""
}
