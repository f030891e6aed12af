// Package work has the commands that show, steer and reach work that a fleet already has.
package work

import (
	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
)

// Commands returns them in the order of the help.
func Commands() []*cobra.Command {
	return cli.Group(cli.Work,
		psCommand(), showCommand(), whyCommand(), logsCommand(), waitCommand(), getCommand(), resultsCommand(), execCommand(),
		attachCommand(), forwardCommand(),
		requestCommand("cancel", "Stop tasks; the files that they have made are kept",
			(*client.Client).Cancel, fleet.Cancelling, fleet.Reverting),
		requestCommand("pause", "Have tasks save and stop, and free their room", (*client.Client).Pause, fleet.Pausing),
		requestCommand("resume", "Have paused tasks carry on", (*client.Client).Resume),
		retryCommand(), modifyCommand(), deleteCommand(), secretCommand(), notifyCommand(), queueCommand(),
	)
}
