// Package admin has the commands about the fleet as a whole: its members, users, moves, settings and history.
package admin

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Commands returns them in the order of the help.
// local makes the checks for doctor that can be made only on this machine.
func Commands(release string, local func(context.Context) []*pb.Finding) []*cobra.Command {
	return slices.Concat(
		cli.Group(cli.Work, usageCommand()),
		cli.Group(cli.Joining, loginCommand(), inviteCommand(), revokeCommand(), usersCommand()),
		cli.Group(cli.Operators,
			statusCommand(), membersCommand(), movesCommand(), eventsCommand(), schedCommand(), traceCommand(), poolsCommand(),
			moveCommand(), pinCommand(), unpinCommand(), cordonCommand(), uncordonCommand(), drainCommand(), reformCommand(),
			settingsCommand(), pluginCommand(), doctorCommand(release, local), envCommand(), versionCommand(release),
		),
	)
}
