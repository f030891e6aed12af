package spec

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	loneNegation = regexp.MustCompile(`\b(when|precedence):[ \t]+![ \t]`)
	bareChoice   = regexp.MustCompile(`\b(when|precedence):[ \t]+[^"'|>\s].*\?.*: `)
)

// Plugin is a file of rules. Its expressions are compiled by the leader.
type Plugin struct {
	Name  string
	Rules *pb.PluginRules
	// Line returns the line of a key, such as depend.1.when.
	Line func(key string) int
}

// ParsePlugin reads one whole, or says what is wrong with it.
func ParsePlugin(name string, data []byte) (*Plugin, error) {
	rules := &pb.PluginRules{}
	p, r := &Plugin{Rules: rules}, &reader{file: name, lines: map[string]int{"": 1}}
	p.Line = (&Definition{lines: r.lines}).Line
	return p, r.only(data, "a plugin", func(v value) {
		r.read(v, "name: short-first", keys{
			"name":        scalar(r, &p.Name, word),
			"refuse":      func(v value) { rules.Refuse = r.pluginRules(v) },
			"depend":      func(v value) { rules.Depend = r.pluginRules(v) },
			"unavailable": func(v value) { rules.Unavailable = r.pluginRules(v) },
			"precedence":  scalar(r, &rules.Precedence, word),
		})
		switch listed := len(rules.GetRefuse()) + len(rules.GetDepend()) + len(rules.GetUnavailable()); {
		case len(r.problems) > 0:
		case p.Name == "":
			r.complain(v.line(), "name is missing; give the plugin one, such as name: deadlines")
		case listed == 0 && rules.GetPrecedence() == "":
			r.complain(v.line(), "it has no rules; give at least one of refuse, depend, unavailable and precedence")
		}
	})
}

// only reads a file that holds one value.
func (r *reader) only(data []byte, what string, read func(value)) error {
	text, err := decode(data)
	if err != nil {
		return fmt.Errorf("%s: %w", r.file, err)
	}
	values := r.documents(text)
	// YAML would drop a ! that stands alone, and so turn a condition into its opposite.
	if at := loneNegation.FindStringIndex(text); at != nil {
		r.complain(strings.Count(text[:at[0]], "\n")+1, "YAML reads ! as a tag; put quotes around the value")
	}
	switch {
	case len(r.problems) > 0 && bareChoice.MatchString(text):
		return fmt.Errorf("%w; and put quotes around an expression that has ? and : in it", r.problems[0])
	case len(r.problems) > 0:
	case len(values) == 0:
		return fmt.Errorf("%s is empty; it should hold %s", r.file, what)
	case len(values) > 1:
		r.complain(values[1].line(), "the file should hold %s, as keys with values, and not a list or several", what)
	default:
		read(values[0])
	}
	return errors.Join(r.problems[:min(len(r.problems), maxProblems)]...)
}

func (r *reader) pluginRules(v value) (rules []*pb.PluginRule) {
	for i, item := range v.items() {
		rule, at := &pb.PluginRule{}, r.resolve(item, fmt.Sprint(v.key, ".", i+1))
		r.lines[at.key] = at.line()
		r.read(at, "{when: gpus > 4, why: it is too wide}", keys{
			"when": scalar(r, &rule.When, word), "why": scalar(r, &rule.Why, word), "name": scalar(r, &rule.Name, word),
		})
		rules = append(rules, rule)
	}
	return rules
}

// ParsePluginData turns a YAML or JSON map into JSON. A date becomes a time as RFC 3339 writes it, in UTC if it names
// no zone, since that is the one form that CEL reads.
func ParsePluginData(name string, data []byte) ([]byte, error) {
	r, object := &reader{file: name}, map[string]any{}
	if err := r.only(data, "a plugin's data", func(v value) { object = r.object(v, 0) }); err != nil {
		return nil, err
	}
	return json.Marshal(object)
}

func (r *reader) object(v value, depth int) map[string]any {
	object := map[string]any{}
	for _, p := range r.pairs(v, "ann: 2", 0) {
		object[p.name] = r.anything(p.value, depth+1)
	}
	return object
}

func (r *reader) anything(v value, depth int) any {
	switch {
	case v.absent():
		return nil
	case depth > maxNesting:
		r.complain(v.line(), "this is nested over %d deep, or holds itself; write it flatter", maxNesting)
		r.steps = maxSteps
		return nil
	case v.is(yaml.MappingNode):
		return r.object(v, depth)
	case v.is(yaml.SequenceNode):
		list := []any{}
		for _, item := range v.items() {
			list = append(list, r.anything(r.resolve(item, v.key), depth+1))
		}
		return list
	}
	var decoded any
	if err := v.node.Decode(&decoded); err != nil {
		r.wrong(v, "%v; if it is text, put quotes around it", err)
	}
	switch decoded := decoded.(type) {
	case time.Time:
		return decoded.Format(time.RFC3339)
	case float64:
		if math.IsInf(decoded, 0) || math.IsNaN(decoded) {
			r.wrong(v, "JSON has no such number as %s; write a large one, or put quotes around it", v.node.Value)
		}
	case int, int64, uint64:
		// YAML would read the room 010 as 8.
		if digits := strings.TrimLeft(v.node.Value, "+-"); len(digits) > 1 && digits[0] == '0' {
			return v.node.Value
		}
	}
	return decoded
}
