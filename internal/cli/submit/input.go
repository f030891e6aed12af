package submit

import (
	"cmp"
	"context"
	"os"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/work"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/input"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// chooseInput passes a pipe or a file on unasked, where there is one subtask to read it and this process stays.
func (f *runFlags) chooseInput() {
	spec := f.def.GetSpec()
	switch _, piped := input.Piped(os.Stdin); {
	case f.tty:
		spec.Input, spec.Window = pb.Input_INPUT_TERMINAL, work.TerminalSize()
		spec.Env["TERM"] = cmp.Or(spec.GetEnv()["TERM"], os.Getenv("TERM"), "xterm")
	case f.interactive || piped && !f.detach && definition.Alone(f.def.GetProgram(), f.def.GetRecipe()):
		spec.Input = pb.Input_INPUT_PIPE
	}
}

// watchInput warns of input that is not passed on.
func (f *runFlags) watchInput(p cli.Printer) (done func()) {
	switch {
	case f.detach:
		return p.WatchInput("leave --detach out, or ship it as a file and write `sh -c 'COMMAND < FILE'`")
	case f.def.GetSpec().GetInput() != pb.Input_INPUT_UNSPECIFIED:
		return func() {}
	case definition.Alone(f.def.GetProgram(), f.def.GetRecipe()):
		return p.WatchInput("pass it on with -i")
	}
	return p.WatchInput("ship it as a file and write `sh -c 'COMMAND < FILE'`, use `--each -` for a subtask a line")
}

// openConsole cancels a task that cannot be given all its input, since its result would be wrong.
func (a *attachment) openConsole(ctx context.Context) *work.Console {
	return work.OpenConsole(ctx, a.Session, a.name, a.def.GetSpec(), a.def.GetRecipe().GetForward(), func(err error) {
		a.Remark("sublet: cancelling %s: %v", a.name, err)
		if _, err := a.Cancel(ctx, a.name); err != nil && client.Code(err) != client.Conflict {
			a.Remark("sublet: %v", err)
		}
	})
}
