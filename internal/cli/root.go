// Package cli is the frame of the sublet command: help, arguments, the connection, printing and exit codes.
// The commands are in the packages beneath it, and reach a fleet only through the public client.
package cli

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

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

// Help lists commands in the order in which they were added.
func init() { cobra.EnableCommandSorting = false }

// NewRoot returns the top command, with these beneath it.
func NewRoot(release string, commands ...*cobra.Command) *cobra.Command {
	root := Parent("sublet",
		"sublet runs work on idle machines, and moves it when their owners return.")
	root.Version, root.SilenceErrors, root.SilenceUsage = release, true, true
	root.AddGroup(&cobra.Group{ID: Trying, Title: "Trying it:"}, &cobra.Group{ID: Work, Title: "Work:"},
		&cobra.Group{ID: Owners, Title: "Owners:"},
		&cobra.Group{ID: Joining, Title: "Joining:"}, &cobra.Group{ID: Operators, Title: "Operators:"},
		&cobra.Group{ID: WhatIf, Title: "What if:"})
	root.AddCommand(commands...)
	root.SetCompletionCommandGroupID(Operators)
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		asParent(completion)
	}
	root.SetHelpCommand(helpCommand())
	root.InitDefaultHelpCmd()
	root.SetHelpFunc(showHelp)
	root.SetFlagErrorFunc(flagError)
	root.SetGlobalNormalizationFunc(ownName)
	return root
}

// Group puts commands under one heading of the main help.
func Group(id string, commands ...*cobra.Command) []*cobra.Command {
	for _, cmd := range commands {
		cmd.GroupID = id
	}
	return commands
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
		return Usage("%s has no flag %.80s; flags go after the command, and `%s --help` lists the commands",
			cmd.Name(), typed, cmd.CommandPath())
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
