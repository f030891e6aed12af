// Package simulate has `sublet sim`, which runs the real scheduler in virtual time.
package simulate

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
)

// Command returns `sim` with those beneath it.
func Command() *cobra.Command {
	cmd := cli.Parent("sim", "Run the real scheduler on a trace or a model, in virtual time; needs no fleet")
	cmd.GroupID = cli.WhatIf
	cmd.AddCommand(simPlacementCommand(), simQueueCommand(), simFairShareCommand(), simWarmCommand(), simFleetCommand(),
		simOwnersCommand())
	return cmd
}

// simulation makes a command that takes --json and talks to no fleet.
func simulation(use, short string, run func(context.Context, cli.Printer) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cli.Takes}
	cli.JSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return run(cmd.Context(), cli.PrinterOf(cmd))
	}
	return cmd
}
