// Package admin has the commands about the fleet as a whole: its members, users, moves, settings and history.
package admin

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
)

// Commands returns them in the order of the help.
func Commands(release string) []*cobra.Command {
	return slices.Concat(
		cli.Group(cli.Work, usageCommand()),
		cli.Group(cli.Joining, loginCommand(), inviteCommand(), revokeCommand(), usersCommand()),
		cli.Group(cli.Operators,
			statusCommand(), membersCommand(), movesCommand(), eventsCommand(), schedCommand(), traceCommand(), poolsCommand(),
			moveCommand(), pinCommand(), unpinCommand(), cordonCommand(), uncordonCommand(), drainCommand(), reformCommand(),
			settingsCommand(), pluginCommand(), doctorCommand(release), envCommand(), versionCommand(release),
		),
	)
}
