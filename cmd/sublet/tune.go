package main

import (
	"crypto/ed25519"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/spf13/cobra"

	agent "github.com/sublet/sublet/services/member-agent"
)

// ballast is never touched, and so takes no memory itself. It spares a service dozens of collections a second.
var ballast []byte

// uncollectedFor is longer than most commands take.
const uncollectedFor = 50 * time.Millisecond

// tune is for every process but a keeper, which should stay small.
func tune() {
	if len(os.Args) > 1 && os.Args[1] == "keeper" {
		return
	}
	percent := debug.SetGCPercent(-1)
	time.AfterFunc(uncollectedFor, func() {
		// An agent has its own, which it drops when it is idle.
		if !slices.Contains(os.Args, "agent") && !slices.Contains(os.Args, "join") {
			ballast = make([]byte, 8<<20)
		}
		debug.SetGCPercent(percent)
		runtime.KeepAlive(ballast)
	})
	// The first signature builds a table, which another core can do while the command is being read and the bus dialled.
	go ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
}

// lasting marks a command that runs services.
func lasting(cmd *cobra.Command) *cobra.Command {
	cmd.PersistentPreRun = func(*cobra.Command, []string) { agent.SlackenTimers() }
	return cmd
}
