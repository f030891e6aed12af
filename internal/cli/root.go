// Package cli is the sublet command's frame, and every command that only talks to a fleet.
package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
)

// The groups of the main help.
const (
	Trying    = "trying"
	Work      = "work"
	Owners    = "owners"
	Joining   = "joining"
	Operators = "operators"
	WhatIf    = "what if"
)

// The exit codes besides 0.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

type usageError struct{ error }

// Usage makes an error that is the command line's fault.
func Usage(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// NewRoot returns the command, with more of them placed first in their groups.
func NewRoot(release string, more ...*cobra.Command) *cobra.Command {
	cobra.EnableCommandSorting = false
	root := Parent("sublet", "sublet lends idle machines to each other, and moves guests with their state when an owner returns.")
	root.Version, root.SilenceErrors, root.SilenceUsage = release, true, true
	root.AddGroup(&cobra.Group{ID: Trying, Title: "Trying it:"}, &cobra.Group{ID: Work, Title: "Work:"}, &cobra.Group{ID: Owners, Title: "Owners:"},
		&cobra.Group{ID: Joining, Title: "Joining:"}, &cobra.Group{ID: Operators, Title: "Operators:"}, &cobra.Group{ID: WhatIf, Title: "What if:"})
	root.AddCommand(more...)
	for group, commands := range map[string][]*cobra.Command{
		Work: slices.Concat(
			[]*cobra.Command{runCommand(), applyCommand(), psCommand(), showCommand(), whyCommand(), logsCommand(), waitCommand(), getCommand(), execCommand(), forwardCommand()},
			taskCommands(), []*cobra.Command{deleteCommand(), secretCommand(), queueCommand(), usageCommand()},
		),
		Joining: {loginCommand(), inviteCommand(), revokeCommand(), usersCommand()},
		Operators: {
			statusCommand(), membersCommand(), movesCommand(), eventsCommand(), schedCommand(), traceCommand(), poolsCommand(),
			moveCommand(), pinCommand(), unpinCommand(), cordonCommand(), uncordonCommand(), drainCommand(), reformCommand(),
			settingsCommand(), doctorCommand(release), envCommand(), versionCommand(release),
		},
		WhatIf: {simCommand()},
	} {
		for _, cmd := range commands {
			cmd.GroupID = group
			root.AddCommand(cmd)
		}
	}
	root.SetCompletionCommandGroupID(Operators)
	root.SetHelpCommandGroupID(Operators)
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		asParent(completion)
	}
	root.InitDefaultHelpCmd()
	if help, _, err := root.Find([]string{"help"}); err == nil {
		help.Args = knownTopic
	}
	root.SetFlagErrorFunc(flagError)
	root.SetGlobalNormalizationFunc(ownName)
	return root
}

// knownTopic refuses `help NONSENSE` as NONSENSE itself is refused.
func knownTopic(help *cobra.Command, args []string) error {
	topic, rest, err := help.Root().Find(args)
	if err == nil && len(rest) > 0 && topic.HasSubCommands() {
		return topic.RunE(topic, rest)
	}
	return err
}

// Parent returns a command that only holds others.
func Parent(use, short string) *cobra.Command {
	return asParent(&cobra.Command{Use: use, Short: short})
}

func asParent(cmd *cobra.Command) *cobra.Command {
	// The misspelt command is the mistake to name, not the flags that follow it.
	cmd.Flags().SetInterspersed(false)
	cmd.Args = cobra.ArbitraryArgs
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var names []string
		for _, sub := range cmd.Commands() {
			if sub.IsAvailableCommand() {
				names = append(names, sub.Name())
			}
		}
		if len(args) > 0 {
			return Usage("there is no command %.80q; %s", args[0], suggest.Hint(args[0], "commands", names))
		}
		if err := cmd.Help(); err != nil || !cmd.HasParent() {
			return err
		}
		return Usage("%s needs one of %s", cmd.Name(), strings.Join(names, ", "))
	}
	return cmd
}

func flagError(cmd *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return Usage("%v; see `%s --help`", err, cmd.CommandPath())
	}
	var names []string
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, "--"+flag.Name) })
	typed := "--" + unknown.GetSpecifiedName()
	if short := unknown.GetSpecifiedShortnames(); short != "" {
		typed = "-" + short
	}
	if cmd.HasAvailableSubCommands() && suggest.Nearest(typed, names) == "" {
		return Usage("%s has no flag %.80s; flags go after the command, and `%s --help` lists the commands", cmd.Name(), typed, cmd.CommandPath())
	}
	if own, ok := slurmAdvice[typed]; ok && cmd.Name() == "run" {
		return Usage("run has no flag %s, which is Slurm's; %s", typed, own)
	}
	// A flag that was cut short is likelier than one misspelt.
	if i := slices.Index(names, typed+"s"); i >= 0 {
		names = names[i : i+1]
	}
	return Usage("%s has no flag %.80s; %s", cmd.Name(), typed, suggest.Hint(typed, "flags", names))
}

// Execute runs a command line and returns its exit code.
func Execute(ctx context.Context, root *cobra.Command) int {
	err := root.ExecuteContext(ctx)
	switch code, isCode := errors.AsType[exitCode](err); {
	case err == nil || isCode:
		return int(code)
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		return exitInterrupted
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		root.PrintErrln("sublet:", plain(line))
	}
	if _, ok := errors.AsType[usageError](err); ok {
		return exitUsage
	}
	return exitFailure
}

// Takes checks a command's arguments against its usage line, in which one in brackets may be left out and a last one that ends in … repeated.
func Takes(cmd *cobra.Command, args []string) error {
	var wanted []string
	for _, word := range strings.Fields(cmd.Use)[1:] {
		if strings.HasPrefix(word, "-") {
			break
		}
		wanted = append(wanted, word)
	}
	switch {
	case len(args) < len(wanted) && !strings.HasPrefix(wanted[len(args)], "["):
		return Usage("%s is missing; usage: %s", strings.TrimSuffix(wanted[len(args)], "…"), cmd.UseLine())
	case len(args) > len(wanted) && !strings.HasSuffix(cmd.Use, "…"):
		return Usage("%.80q is one argument too many; usage: %s", args[len(wanted)], cmd.UseLine())
	}
	return nil
}

// session is one command's connection and output.
type session struct {
	*client.Client
	printer
	args []string
}

// command makes one that talks to a fleet, and takes --json.
func command(use, short string, run func(context.Context, *session) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: Takes}
	jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := connect(cmd)
		if err != nil {
			return err
		}
		defer c.Close()
		return run(cmd.Context(), &session{c, printerOf(cmd), args})
	}
	cmd.ValidArgsFunction = complete
	return cmd
}

// workCommand makes one that names work, and so takes --keyspace too.
func workCommand(use, short string, run func(context.Context, *session) error) *cobra.Command {
	cmd := command(use, short, run)
	cmd.Flags().String("keyspace", "", "the keyspace to look in (default: your own)")
	return cmd
}

func connect(cmd *cobra.Command) (*client.Client, error) {
	keyspace, _ := cmd.Flags().GetString("keyspace") // A command without the flag uses the default.
	if err := fleet.CheckName(keyspace); err != nil && keyspace != "" {
		return nil, Usage("--keyspace: %v", err)
	}
	return client.Connect(client.Options{Keyspace: keyspace})
}
