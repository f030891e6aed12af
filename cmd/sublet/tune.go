package main

import (
	"github.com/spf13/cobra"

	agent "github.com/sublet/sublet/services/member-agent"
)

// ballast is never touched, and so takes no memory itself. It keeps a small heap from being collected dozens of times a second.
var ballast []byte

// lasting tunes the process for a command that runs services.
func lasting(cmd *cobra.Command) *cobra.Command {
	cmd.PersistentPreRun = func(*cobra.Command, []string) {
		agent.SlackenTimers()
		ballast = make([]byte, 8<<20)
	}
	return cmd
}
