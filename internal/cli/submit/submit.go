// Package submit has the commands that hand work to a fleet: run, apply and data.
package submit

import (
	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
)

// Commands returns them in the order of the help.
func Commands() []*cobra.Command {
	return cli.Group(cli.Work, runCommand(), applyCommand(), schemaCommand(), dataCommand(), pullCommand())
}
