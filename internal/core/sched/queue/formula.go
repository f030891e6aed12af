package queue

import (
	"fmt"

	"cel.dev/cel-go/cel"

	"github.com/sublet/sublet/plugin"
)

const formulaName = "formula"

// formula is a site's own CEL expression for a task's term.
type formula struct {
	plugin.Base
	program cel.Program
	err     error
}

func newFormula(text string) (f formula) {
	var c *compiler
	if c, f.err = newCompiler(variables(&plugin.Task{})); f.err == nil {
		f.program, f.err = c.number(text)
	}
	return f
}

// CheckFormula says what is wrong with one.
func CheckFormula(text string) error { return newFormula(text).err }

func (f formula) Precedence(t *plugin.Task) (float64, error) {
	if f.err != nil {
		return 0, f.err
	}
	value, _, err := f.program.Eval(variables(t))
	if err != nil {
		return 0, fmt.Errorf("it fails for this task: %w", err)
	}
	return hoursOf(value)
}
