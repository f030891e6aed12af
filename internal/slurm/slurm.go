// Package slurm has Slurm's commands, as a front to the public client. Job N is the task slurm-N.
//
// What they print on stdout, and their exit codes, are Slurm's. Complaints are in sublet's words.
package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/slurm/job"
)

// version is that of the Slurm whose answers these commands are compared with. Clients choose their options by it.
const version = "22.05.8"

type command struct {
	run func(context.Context, *session, []string) error
	// usageCode is its exit code for a command line that it cannot read.
	usageCode int
}

var commands = map[string]command{
	"sbatch": {sbatch, 255}, "srun": {srun, 255}, "squeue": {squeue, 1}, "sacct": {sacct, 1}, "scancel": {scancel, 1},
	"scontrol": {scontrol, 1}, "sinfo": {sinfo, 1},
}

// Names lists the commands.
func Names() []string { return slices.Sorted(maps.Keys(commands)) }

// session is one command's connection and output. It has no client until connect is called.
type session struct {
	cli.Session
	command string
	spool   returns.Spool
}

// Main runs one of the commands, and returns its exit code.
func Main(ctx context.Context, name string, args []string) int {
	s := &session{command: name}
	s.Printer = cli.Printer{Stdout: os.Stdout, Stderr: os.Stderr, Quiet: true}
	err := commands[name].run(ctx, s, args)
	if s.Client != nil {
		s.Close()
	}
	if code, isCode := errors.AsType[cli.ExitCode](err); err == nil || isCode {
		return int(code)
	} else if ctx.Err() != nil {
		return 128 + int(syscall.SIGINT)
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		s.note("error: %s", line)
	}
	if _, usage := errors.AsType[job.UsageError](err); usage && !errors.Is(err, job.ErrDependency) {
		return commands[name].usageCode
	}
	return cli.ExitFailure
}

func (s *session) note(format string, args ...any) { s.Remark(s.command+": "+format, args...) }

func (s *session) print(lines ...string) error {
	if len(lines) == 0 {
		return nil
	}
	_, err := io.WriteString(s.Stdout, strings.Join(lines, "\n")+"\n")
	return err
}

// parse ends the command with success if all that it is asked for is its help or version.
func (s *session) parse(options []job.Option, args []string, ordered bool) (rest []string, err error) {
	var help, showVersion bool
	all := append(slices.Clone(options), job.Flag("help h", &help), job.Flag("usage", &help),
		job.Flag("version V", &showVersion))
	switch rest, err = job.Parse(all, args, ordered); {
	case err != nil:
		return nil, err
	case help:
		lines := []string{s.command + " is sublet's, and reads these options of Slurm's; docs/slurm.md says what they do."}
		for _, option := range options {
			long, short, _ := strings.Cut(strings.TrimRight(option.Names, "=?"), " ")
			lines = append(lines, strings.TrimSuffix("  --"+long+", -"+short, ", -"))
		}
		return nil, cmp.Or[error](s.print(lines...), cli.ExitCode(0))
	case showVersion:
		return nil, cmp.Or[error](s.print("slurm "+version), cli.ExitCode(0))
	}
	return rest, nil
}

// parseAll is for a command that takes only options, and then connects.
func (s *session) parseAll(options []job.Option, args []string) error {
	rest, err := s.parse(options, args, false)
	if err == nil && len(rest) > 0 {
		err = fmt.Errorf("%.80q is no option; --help lists them", rest[0])
	}
	if err != nil {
		return err
	}
	return s.connect()
}

// connect also sees to it that files are on their way back, as they are not after this machine has restarted.
func (s *session) connect() (err error) {
	if s.Client, err = client.Connect(client.Options{}); err != nil {
		return err
	}
	if s.spool, err = returns.Open(); err != nil {
		return err
	}
	return s.spool.Wake()
}
