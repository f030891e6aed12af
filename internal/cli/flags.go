package cli

import (
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/internal/core/fleet"
)

// ParsedFlag adds a flag that is read as its key in a file would be.
func ParsedFlag[T any](set *pflag.FlagSet, into *T, name string, parse func(string) (T, error), usage string) {
	set.Func(name, usage, func(text string) (err error) {
		*into, err = parse(strings.TrimSpace(text))
		return err
	})
}

// Optional tells a flag that was given from one that was not.
func Optional[T any](parse func(string) (T, error)) func(string) (*T, error) {
	return func(text string) (*T, error) {
		value, err := parse(text)
		return &value, err
	}
}

// ParseSettings reads and checks KEY=VALUE arguments.
func ParseSettings(args []string) (map[string]string, error) {
	values := map[string]string{}
	for _, arg := range args {
		name, value, ok := strings.Cut(arg, "=")
		if !ok {
			return nil, Usage("%.80q is not KEY=VALUE; write one such as hold=5s", arg)
		}
		values[strings.TrimSpace(name)] = value
	}
	if _, err := fleet.DefaultSettings().With(values); err != nil {
		return nil, Usage("%v", err)
	}
	return values, nil
}

const maxTokenBytes = 64 << 10

// Token returns the token that a command was given.
// With - it comes from standard input, where no list of processes shows it.
func Token(cmd *cobra.Command, arg string) (string, error) {
	if arg != "-" {
		return arg, nil
	}
	text, err := io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxTokenBytes))
	return string(text), err
}
