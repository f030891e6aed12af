package queue

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"

	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/plugin"
)

// maxCost keeps one expression from holding up the leader. CEL counts about one for each operation.
const maxCost = 10_000

// variables are what every expression may use.
func variables(t *plugin.Task) map[string]any {
	labels := map[string]string{}
	for _, term := range t.Labels {
		key, value, _ := strings.Cut(term, "=")
		labels[key] = value
	}
	return map[string]any{
		"user": t.User, "account": t.Account, "keyspace": t.Keyspace, "name": t.Name, "kind": t.Kind,
		"labels": labels, "command": t.Command, "started": t.Started, "submitted": t.Submitted,
		"priority": float64(t.Priority), "ranks": float64(t.Ranks),
		"cpu": t.CPU, "gpus": float64(t.GPUs), "memory_gib": t.MemoryGiB,
		"hours": t.Time.Hours(), "predicted_hours": t.Predicted.Hours(), "width": t.Width,
	}
}

// compiler declares variables with the types of an example's.
type compiler struct {
	env   *cel.Env
	names []string
	// used holds the names that its expressions refer to.
	used map[string]bool
}

func newCompiler(example map[string]any) (*compiler, error) {
	options := []cel.EnvOption{cel.CrossTypeNumericComparisons(true), cel.OptionalTypes()}
	for _, operator := range []string{
		operators.Equals, operators.NotEquals, operators.Add, operators.Subtract, operators.Multiply, operators.Divide,
	} {
		options = append(options, cel.Macros(wholeNumbers(operator, example)))
	}
	for name, value := range example {
		kind := cel.MapType(cel.StringType, cel.DynType)
		switch value.(type) {
		case string:
			kind = cel.StringType
		case float64:
			kind = cel.DoubleType
		case bool:
			kind = cel.BoolType
		case time.Time:
			kind = cel.TimestampType
		case []string:
			kind = cel.ListType(cel.StringType)
		case map[string]string:
			kind = cel.MapType(cel.StringType, cel.StringType)
		}
		options = append(options, cel.Variable(name, kind))
	}
	env, err := cel.NewEnv(options...)
	return &compiler{env, slices.Sorted(maps.Keys(example)), map[string]bool{}}, err
}

// wholeNumbers lets people write gpus == 0. CEL would want 0.0 there, though it takes gpus > 0.
func wholeNumbers(operator string, example map[string]any) cel.Macro {
	return cel.GlobalMacro(operator, 2, func(f cel.MacroExprFactory, _ ast.Expr, args []ast.Expr) (ast.Expr, *cel.Error) {
		for i, arg := range args {
			whole, isWhole := arg.AsLiteral().(types.Int)
			if _, isNumber := example[args[1-i].AsIdent()].(float64); isWhole && isNumber {
				args = slices.Clone(args)
				args[i] = f.NewLiteral(types.Double(whole))
				return f.NewCall(operator, args...), nil
			}
		}
		return nil, nil
	})
}

func (c *compiler) number(text string) (cel.Program, error) {
	return c.compile(text, "a number of hours, as in gpus > 0 ? 2.0 : 0.0", cel.DoubleType, cel.IntType)
}

func (c *compiler) condition(text string) (cel.Program, error) {
	return c.compile(text, "true or false, as in gpus > 0", cel.BoolType)
}

func (c *compiler) compile(text, wanted string, kinds ...*cel.Type) (cel.Program, error) {
	checked, issues := c.env.Compile(text)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		where := fmt.Sprint("character ", first.Location.Column()+1)
		if first.Location.Line() > 1 {
			where += fmt.Sprint(" of its line ", first.Location.Line())
		}
		return nil, fmt.Errorf("at %s: %.300s; write numbers as 2.0, and use %s",
			where, first.Message, strings.Join(c.names, ", "))
	}
	// What comes from pushed data has no type until it is evaluated.
	if kind := checked.OutputType(); kind != cel.DynType && !slices.Contains(kinds, kind) {
		return nil, fmt.Errorf("it gives a %s, and must give %s", kind, wanted)
	}
	for _, reference := range checked.NativeRep().ReferenceMap() {
		c.used[reference.Name] = true
	}
	return c.env.Program(checked, cel.CostLimit(maxCost))
}

func hoursOf(value ref.Val) (float64, error) {
	var hours float64
	switch number := value.(type) {
	case types.Double:
		hours = float64(number)
	case types.Int:
		hours = float64(number)
	default:
		return 0, fmt.Errorf("it gives a %s, and not a number", value.Type().TypeName())
	}
	if math.IsNaN(hours) {
		return 0, errors.New("it gives no number for this task")
	}
	return min(max(hours, -pluginhost.MaxHours), pluginhost.MaxHours), nil
}
