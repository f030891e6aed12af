// Sublet lends idle machines to each other, and moves guests with their state when an owner returns.
package main

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/slurm"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/admin"
	"github.com/sublet/sublet/internal/cli/owner"
	"github.com/sublet/sublet/internal/cli/simulate"
	"github.com/sublet/sublet/internal/cli/ssh"
	"github.com/sublet/sublet/internal/cli/submit"
	"github.com/sublet/sublet/internal/cli/work"
	"github.com/sublet/sublet/internal/tracing"
	agent "github.com/sublet/sublet/services/member-agent"
)

func main() {
	agent.RunAsSandbox()
	// Most commands are over before this, and collecting would add a quarter to their CPU time.
	percent := debug.SetGCPercent(-1)
	time.AfterFunc(50*time.Millisecond, func() { debug.SetGCPercent(percent) })
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second Ctrl-C ends the process at once.
	context.AfterFunc(ctx, stop)
	if name := filepath.Base(os.Args[0]); slices.Contains(slurm.Names(), name) {
		os.Exit(slurm.Main(ctx, name, os.Args[1:]))
	}
	os.Exit(cli.Execute(ctx, newRoot()))
}

func newRoot() *cobra.Command {
	return cli.NewRoot(release(), slices.Concat(
		owner.Commands(findMembers),
		[]*cobra.Command{
			demoCommand(), leaveCommand(), backupCommand(), restoreCommand(), joinCommand(), upCommand(),
			serveCommand(), dashboardCommand(), supervisorCommand(), probeCommand(), packageFilesCommand(),
		},
		submit.Commands(), work.Commands(), ssh.Commands(), slurm.Commands(),
		admin.Commands(release(), checkThisMachine), []*cobra.Command{simulate.Command()},
	)...)
}

// release is the module's version, which the go command derives from the tag or commit that it builds.
func release() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

func newLog() *slog.Logger {
	if os.Getenv("SUBLET_LOG") == "json" {
		return slog.New(tracing.Logging(slog.NewJSONHandler(os.Stderr, nil)))
	}
	return slog.New(tracing.Logging(slog.NewTextHandler(os.Stderr, nil)))
}
