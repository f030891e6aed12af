package cli

import (
	"context"

	"github.com/spf13/cobra"
)

func simCommand() *cobra.Command {
	cmd := Parent("sim", "Run the real scheduler on a trace or a model, in virtual time; needs no fleet")
	cmd.AddCommand(simPlacementCommand(), simQueueCommand(), simFairShareCommand(), simWarmCommand(), simFleetCommand())
	return cmd
}

// simulation makes a command that takes --json and talks to no fleet.
func simulation(use, short string, run func(context.Context, printer) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: Takes}
	jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return run(cmd.Context(), printerOf(cmd))
	}
	return cmd
}
