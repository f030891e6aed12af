package script

import (
	"cmp"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/sublet/sublet/internal/core/definition"
)

// edit replaces a stretch of a script.
type edit struct {
	from, to uint
	text     string
}

// shellScript gathers the edits that make a shell expand each placeholder as the variable that it is.
type shellScript struct {
	source string
	vars   map[string]string
	edits  []edit
	// done holds the words that have been replaced whole.
	done map[*syntax.Word]bool
	err  error
}

// fillShell sets the variables on the script's first line too, since `env -i`, sudo or a container would drop them.
func fillShell(source string, vars map[string]string) (string, error) {
	file, err := syntax.NewParser().Parse(strings.NewReader(source), "")
	if err != nil {
		return fillPlain(source, vars)
	}
	s := &shellScript{source: source, vars: vars, done: map[*syntax.Word]bool{}}
	syntax.Walk(file, s.visit)
	var out strings.Builder
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		if text := "${" + name + "}"; placeholder.MatchString(text) && strings.Contains(source, text) {
			out.WriteString(name + "=" + quoted(vars[name]) + "; ")
		}
	}
	slices.SortFunc(s.edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	var done uint
	for _, e := range s.edits {
		if e.from < done || e.to < e.from || e.to > uint(len(source)) {
			return fillPlain(source, vars)
		}
		out.WriteString(source[done:e.from] + e.text)
		done = e.to
	}
	return out.String() + source[done:], s.err
}

func quoted(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

func (s *shellScript) text(n syntax.Node) string {
	return s.source[min(n.Pos().Offset(), uint(len(s.source))):min(n.End().Offset(), uint(len(s.source)))]
}

func (s *shellScript) replace(n syntax.Node, text string, err error) {
	s.edits, s.err = append(s.edits, edit{n.Pos().Offset(), n.End().Offset(), text}), cmp.Or(s.err, err)
}

func (s *shellScript) visit(node syntax.Node) bool {
	switch n := node.(type) {
	case *syntax.Word:
		return !s.done[n]
	case *syntax.CallExpr:
		s.innerScripts(n.Args)
		s.quoteValues(n.Args...)
	case *syntax.WordIter:
		s.quoteValues(n.Items...)
	case *syntax.SglQuoted:
		if reopen := map[bool]string{false: "'", true: "$$'"}[n.Dollar]; placeholder.MatchString(n.Value) {
			s.replace(n, placeholder.ReplaceAllString(s.text(n), `'"$0"`+reopen), nil)
		}
	case *syntax.Stmt:
		for _, r := range n.Redirs {
			s.quoteValues(r.Word)
			// Under a quoted delimiter the shell expands nothing, and to an interpreter the document is code.
			if r.Hdoc != nil && placeholder.MatchString(s.text(r.Hdoc)) &&
				(strings.ContainsAny(s.text(r.Word), `'"\`) || s.runsItsInput(n.Cmd)) {
				text, err := fillPlain(s.text(r.Hdoc), s.vars)
				s.replace(r.Hdoc, text, err)
				s.done[r.Hdoc] = true
			}
		}
	}
	return true
}

// runsItsInput reports whether a command ends with an interpreter that is given no script.
func (s *shellScript) runsItsInput(command syntax.Command) bool {
	if call, ok := command.(*syntax.CallExpr); ok {
		for _, word := range slices.Backward(call.Args) {
			if value, _ := s.value(word.Parts, unquotedEscape); !strings.HasPrefix(value, "-") {
				name := path.Base(value)
				return shells.MatchString(name) || pythons.MatchString(name) || others.MatchString(name)
			}
		}
	}
	return false
}

// innerScripts fills in the arguments that are scripts in their turn, as in `python -c '…'`.
func (s *shellScript) innerScripts(args []*syntax.Word) {
	var before []string
	for _, word := range args {
		value, fixed := s.value(word.Parts, unquotedEscape)
		fill := fillerFor(before, value)
		if len(before) > 0 && (before[0] == "eval" || before[0] == "trap") {
			fill = fillerFor([]string{"sh", "-c"}, value)
		}
		if before = append(before, value); fill == nil {
			continue
		}
		if s.done[word] = true; fixed {
			text, err := fill(value, s.vars)
			s.replace(word, quoted(text), err)
		} else {
			// The inner script is not known until the outer one runs.
			text, err := fillPlain(s.text(word), s.vars)
			s.replace(word, text, err)
		}
	}
}

var (
	unquotedEscape = regexp.MustCompile(`\\(?:\n|(.))`)
	quotedEscape   = regexp.MustCompile("\\\\(?:\n|([$`\"\\\\]))")
)

// value is a word without its quotes, and with its placeholders as they are. It is fixed if it has no other expansion.
func (s *shellScript) value(parts []syntax.WordPart, escape *regexp.Regexp) (value string, fixed bool) {
	var out strings.Builder
	fixed = true
	for _, part := range parts {
		text, ok := s.text(part), true
		switch p := part.(type) {
		case *syntax.Lit:
			text = escape.ReplaceAllString(p.Value, "$1")
		case *syntax.SglQuoted:
			text, ok = p.Value, !p.Dollar
		case *syntax.DblQuoted:
			text, ok = s.value(p.Parts, quotedEscape)
		default:
			ok = placeholder.FindString(text) == text
		}
		out.WriteString(text)
		fixed = fixed && ok
	}
	return out.String(), fixed
}

// quoteValues keeps each of a grid's values in one word. {KEY} does not look as if it needs quotes.
func (s *shellScript) quoteValues(words ...*syntax.Word) {
	for _, word := range words {
		for _, part := range word.Parts {
			text := s.text(part)
			if !s.done[word] && strings.HasPrefix(text, "${"+definition.GridPrefix) && placeholder.FindString(text) == text {
				s.replace(part, `"`+text+`"`, nil)
			}
		}
	}
}
