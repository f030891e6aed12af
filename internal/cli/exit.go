package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

// The exit codes besides 0.
const (
	ExitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

// ExitCode ends the command with a code that is someone else's, and says nothing.
type ExitCode int

func (c ExitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

type usageError struct{ error }

// Usage makes an error that is the command line's fault.
func Usage(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Execute runs a command line and returns its exit code.
func Execute(ctx context.Context, root *cobra.Command) int {
	err := root.ExecuteContext(ctx)
	switch code, isCode := errors.AsType[ExitCode](err); {
	case err == nil || isCode:
		return int(code)
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		return exitInterrupted
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		root.PrintErrln("sublet:", Plain(line))
	}
	if _, ok := errors.AsType[usageError](err); ok {
		return exitUsage
	}
	return ExitFailure
}
