package queue

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/interpreter"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// maxRules is for each list of them.
	maxRules           = pluginhost.MaxDependencies
	maxExpressionBytes = 2000
	// evaluationCost is what starting an evaluation takes, in CEL's units.
	evaluationCost = 10
	// followTimeEvery is how often rules that use the time are evaluated again.
	followTimeEvery = time.Minute
)

// Rules is a plugin that is written in CEL. A rule that fails for a task does not apply to it, and the others still do.
type Rules struct {
	plugin.Base
	refuse, depend, unavailable []rule
	precedence                  *rule
	data                        map[string]any
	timed                       bool
	now, followedAt             time.Time

	// Spent adds up the cost of evaluations. Overrun is set once one has been stopped at the limit.
	Spent   uint64
	Overrun error
	// Failure is that of the last rule which failed. Whoever reads it clears it.
	Failure error
}

type rule struct {
	*pb.PluginRule
	key     string
	program cel.Program
}

// NewRules compiles them. Its error is a definition.FieldError.
func NewRules(written *pb.PluginRules, now time.Time) (*Rules, error) {
	r := &Rules{data: map[string]any{}, now: now, followedAt: now}
	c, err := newCompiler(r.variables(&plugin.Task{}))
	if err != nil {
		return nil, err
	}
	var errs [4]error
	r.refuse, errs[0] = compileRules(c, "refuse", written.GetRefuse())
	r.depend, errs[1] = compileRules(c, "depend", written.GetDepend())
	r.unavailable, errs[2] = compileRules(c, "unavailable", written.GetUnavailable())
	if text := written.GetPrecedence(); text != "" {
		r.precedence = &rule{key: "precedence"}
		r.precedence.program, errs[3] = compileAt("precedence", text, c.number)
	}
	r.timed = c.used["now"]
	return r, cmp.Or(errs[:]...)
}

func faultAt(key, format string, args ...any) error {
	return &definition.FieldError{Key: key, Err: fmt.Errorf(format, args...)}
}

func compileRules(c *compiler, list string, written []*pb.PluginRule) (rules []rule, err error) {
	if len(written) > maxRules {
		return nil, faultAt(list, "has %d rules, and the limit is %d; join some with ||", len(written), maxRules)
	}
	names := fleet.Set{}
	for i, w := range written {
		r := rule{PluginRule: w, key: fmt.Sprintf("%s.%d", list, i+1)}
		switch {
		case w.GetWhen() == "":
			return nil, faultAt(r.key, "has no when; give a condition, such as gpus > 4")
		case w.GetWhy() == "" || len(w.GetWhy()) > pluginhost.MaxText:
			return nil, faultAt(r.key+".why", "say what the task's user is to be told, in up to %d bytes",
				pluginhost.MaxText)
		case list == "depend" && w.GetName() == "":
			return nil, faultAt(r.key, "has no name; give the dependency one, such as weekend")
		case w.GetName() != "" && fleet.CheckName(w.GetName()) != nil:
			return nil, faultAt(r.key+".name", "%w", fleet.CheckName(w.GetName()))
		case w.GetName() != "" && names.Has(w.GetName()):
			return nil, faultAt(r.key+".name", "%s is given twice; give each its own", w.GetName())
		}
		names.Add(w.GetName())
		if r.program, err = compileAt(r.key+".when", w.GetWhen(), c.condition); err != nil {
			return nil, err
		}
		rules = append(rules, r)
	}
	return rules, nil
}

func compileAt(key, text string, compile func(string) (cel.Program, error)) (cel.Program, error) {
	if len(text) > maxExpressionBytes {
		return nil, faultAt(key, "is over %d bytes; push long lists as data", maxExpressionBytes)
	}
	program, err := compile(text)
	if err != nil {
		return nil, faultAt(key, "%w", err)
	}
	return program, nil
}

func (r *Rules) variables(t *plugin.Task) map[string]any {
	all := variables(t)
	all["data"], all["now"] = r.data, r.now
	return all
}

// evaluate returns nil if the rule fails.
func (r *Rules) evaluate(rule *rule, t *plugin.Task) ref.Val {
	if r.Overrun != nil {
		return nil
	}
	value, details, err := rule.program.Eval(r.variables(t))
	if r.Spent += evaluationCost; details != nil && details.ActualCost() != nil {
		r.Spent += *details.ActualCost()
	}
	if _, stopped := errors.AsType[interpreter.EvalCancelledError](err); stopped {
		r.Overrun = fmt.Errorf("%s takes over %d steps for one task; look data up in maps, and not in long lists",
			rule.key, maxCost)
	}
	if err != nil {
		r.Failure = fmt.Errorf("%s: %w", rule.key, err)
		return nil
	}
	return value
}

// holding returns the rules whose conditions hold.
func (r *Rules) holding(rules []rule, t *plugin.Task) (held []rule) {
	for _, rule := range rules {
		switch value := r.evaluate(&rule, t); value {
		case types.True:
			held = append(held, rule)
		case types.False, nil:
		default:
			r.Failure = fmt.Errorf("%s: it gives a %s, and not true or false", rule.key, value.Type().TypeName())
		}
	}
	return held
}

// Validate gives the reason of the first rule that refuses.
func (r *Rules) Validate(t *plugin.Task) error {
	if held := r.holding(r.refuse, t); len(held) > 0 {
		return errors.New(held[0].GetWhy())
	}
	return nil
}

// Dependencies has one for each rule that holds.
func (r *Rules) Dependencies(t *plugin.Task) (dependencies []plugin.Dependency, _ error) {
	for _, rule := range r.holding(r.depend, t) {
		dependencies = append(dependencies, plugin.Dependency{Name: rule.GetName(), Why: rule.GetWhy()})
	}
	return dependencies, nil
}

// Precedence is evaluated only while it is available, so those rules can guard what it looks up.
func (r *Rules) Precedence(t *plugin.Task) (float64, error) {
	if held := r.holding(r.unavailable, t); len(held) > 0 {
		return 0, plugin.Unavailable(held[0].GetWhy())
	}
	if r.precedence == nil {
		return 0, nil
	}
	value := r.evaluate(r.precedence, t)
	if value == nil {
		return 0, nil
	}
	hours, err := hoursOf(value)
	if err != nil {
		r.Failure = fmt.Errorf("precedence: %w", err)
	}
	return hours, nil
}

// Receive takes a JSON object, which becomes the variable data.
func (r *Rules) Receive(text []byte) (plugin.Recompute, error) {
	data := map[string]any{}
	if err := json.Unmarshal(text, &data); err != nil {
		return plugin.Recompute{}, err
	}
	r.data = data
	return plugin.Recompute{All: true}, nil
}

// Tick sets the variable now.
func (r *Rules) Tick(now time.Time) plugin.Recompute {
	if r.now = now; !r.timed || now.Sub(r.followedAt).Abs() < followTimeEvery {
		return plugin.Recompute{}
	}
	r.followedAt = now
	return plugin.Recompute{All: true}
}
