package work

import (
	"cmp"
	"context"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func execCommand() *cobra.Command {
	var input, terminal bool
	cmd := cli.WorkCommand("exec NAME -- COMMAND…", "Run a command beside a running guest, in its directory",
		func(ctx context.Context, s *cli.Session) error {
			return Execute(ctx, s, s.Args[0], client.ExecOptions{Command: s.Args[1:]}, input, terminal)
		})
	cmd.Long = cmd.Short + ".\n\n" +
		"The command has the guest's environment, secrets and network, and is confined as the guest is, with a " +
		"/tmp of its own. The files that it writes become the guest's. It gets SIGHUP when the guest stops or " +
		"moves, or when you disconnect. Only its own user may do this beside a guest that is not confined."
	cmd.Example = "  sublet exec -it train -- bash\n  sublet exec sweep/3 -- tail -n 5 loss.csv"
	cmd.Flags().BoolVarP(&input, "interactive", "i", false, "pass stdin on to the command")
	cmd.Flags().BoolVarP(&terminal, "tty", "t", false, "give the command a terminal")
	cmd.Flags().Lookup("json").Hidden = true
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch dash := cmd.ArgsLenAtDash(); {
		case len(args) == 0 || dash == 0:
			return cli.Usage("NAME is missing; usage: sublet exec [-it] NAME -- COMMAND…")
		case len(args) == 1:
			return cli.Usage("COMMAND is missing; for a shell, run `sublet exec -it %.80s -- sh`", args[0])
		case dash != 1:
			return cli.Usage("-- must come between NAME and COMMAND; usage: sublet exec [-it] NAME -- COMMAND…")
		case cmd.Flags().Changed("json"):
			return cli.Usage("exec prints the command's own output; leave --json out")
		}
		return nil
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return cli.Complete(cmd, args, typed)
	}
	return cmd
}

// Execute runs a command beside a guest, joined to this process, and exits with its code.
func Execute(ctx context.Context, s *cli.Session, name string, opts client.ExecOptions, input, terminal bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	opts.Stdout, opts.Stderr = s.Stdout, s.Stderr
	keys := &rawKeys{}
	defer keys.restore()
	if input {
		opts.Stdin = os.Stdin
	} else {
		defer s.WatchInput("pass it on with -i")()
	}
	if terminal {
		opts.Terminal = &client.Terminal{
			Term: cmp.Or(os.Getenv("TERM"), "xterm"), Resized: followSize(ctx), Size: TerminalSize(),
		}
	}
	if input && terminal && term.IsTerminal(syscall.Stdin) {
		opts.Stdin, opts.Stdout = keys, rawScreen{keys, s.Stdout}
	}
	result, err := s.Exec(ctx, name, opts)
	if keys.restore(); err != nil {
		return err
	}
	if result.GetDetail() != "" {
		s.Remark("sublet: the command %s", result.GetDetail())
	}
	return Failing(cli.ExitCode(result.GetExitCode()), nil, s.Printer)
}

// rawKeys puts the terminal in raw mode at its first use, so that Ctrl-C still works while the guest is being reached.
type rawKeys struct {
	once   sync.Once
	before *term.State
	err    error
}

func (k *rawKeys) begin() error {
	k.once.Do(func() { k.before, k.err = term.MakeRaw(syscall.Stdin) })
	return k.err
}

func (k *rawKeys) Read(p []byte) (int, error) {
	if err := k.begin(); err != nil {
		return 0, err
	}
	return os.Stdin.Read(p)
}

func (k *rawKeys) restore() {
	if k.once.Do(func() { k.err = io.EOF }); k.before != nil {
		_ = term.Restore(syscall.Stdin, k.before) // The terminal has gone.
	}
}

// rawScreen keeps a prompt from showing before the terminal is ready for its answer.
type rawScreen struct {
	keys *rawKeys
	out  io.Writer
}

func (s rawScreen) Write(p []byte) (int, error) {
	if err := s.keys.begin(); err != nil {
		return 0, err
	}
	return s.out.Write(p)
}

// TerminalSize returns nil where there is no terminal.
func TerminalSize() *pb.WindowSize {
	for _, fd := range []int{syscall.Stdout, syscall.Stdin, syscall.Stderr} {
		if columns, rows, err := term.GetSize(fd); err == nil {
			return &pb.WindowSize{Rows: uint32(rows), Columns: uint32(columns)}
		}
	}
	return nil
}

func followSize(ctx context.Context) <-chan *pb.WindowSize {
	changed, sizes := make(chan os.Signal, 1), make(chan *pb.WindowSize)
	signal.Notify(changed, syscall.SIGWINCH)
	go func() {
		defer signal.Stop(changed)
		for {
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
			select {
			case sizes <- TerminalSize():
			case <-ctx.Done():
			}
		}
	}()
	return sizes
}
