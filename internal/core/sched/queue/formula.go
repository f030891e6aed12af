package queue

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"

	"github.com/sublet/sublet/internal/units"
)

const (
	// maxFormulaCost keeps a formula from holding up the leader.
	maxFormulaCost = 10_000
	maxHours       = 1e9
)

// formula is a site's own CEL expression for a task's term.
type formula struct {
	Base
	program cel.Program
	err     error
	history *History
}

func newFormula(text string, history *History) formula {
	f := formula{history: history}
	f.program, f.err = compile(text)
	return f
}

// CheckFormula says what is wrong with one.
func CheckFormula(text string) error {
	_, err := compile(text)
	return err
}

func (f formula) variables(t *Ticket) map[string]any {
	labels := map[string]string{}
	for _, term := range t.Work.GetLabels() {
		key, value, _ := strings.Cut(term, "=")
		labels[key] = value
	}
	return map[string]any{
		"user": t.User, "account": t.Account, "keyspace": t.Work.GetKeyspace(), "name": t.Work.GetName(), "kind": t.Type,
		"labels": labels, "started": t.Started,
		"cpu": float64(t.Needs.GetCpuMillis()) / 1000, "gpus": float64(t.Needs.GetGpus()),
		"memory_gib": float64(t.Needs.GetMemoryBytes()) / units.GiB,
		"hours":      t.Time.Hours(), "predicted_hours": f.history.Predict(t.User, t.Time).Hours(), "width": t.Width,
	}
}

func compile(text string) (cel.Program, error) {
	options, example :=
		[]cel.EnvOption{cel.CrossTypeNumericComparisons(true)}, formula{history: &History{}}.variables(&Ticket{})
	for name, value := range example {
		kind := cel.MapType(cel.StringType, cel.StringType)
		switch value.(type) {
		case string:
			kind = cel.StringType
		case float64:
			kind = cel.DoubleType
		case bool:
			kind = cel.BoolType
		}
		options = append(options, cel.Variable(name, kind))
	}
	env, err := cel.NewEnv(options...)
	if err != nil {
		return nil, err
	}
	ast, issues := env.Compile(text)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return nil, fmt.Errorf("at character %d: %s; write numbers as 2.0, and use %s",
			first.Location.Column()+1, first.Message, strings.Join(slices.Sorted(maps.Keys(example)), ", "))
	}
	if kind := ast.OutputType(); kind != cel.DoubleType && kind != cel.IntType {
		return nil, fmt.Errorf("it gives a %s, and must give a number of hours, as in gpus > 0 ? 2.0 : 0.0", kind)
	}
	return env.Program(ast, cel.CostLimit(maxFormulaCost))
}

func (formula) Name() string { return "formula" }

func (f formula) Precedence(t *Ticket) (float64, string) {
	if f.err != nil {
		return 0, f.err.Error()
	}
	value, _, err := f.program.Eval(f.variables(t))
	if err != nil {
		return 0, "it fails for this task: " + err.Error()
	}
	hours, _ := value.ConvertToType(types.DoubleType).(types.Double)
	if math.IsNaN(float64(hours)) {
		return 0, "it gives no number for this task"
	}
	return min(max(float64(hours), -maxHours), maxHours), ""
}
