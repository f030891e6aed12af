package work

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/input"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func attachCommand() *cobra.Command {
	cmd := cli.WorkCommand("attach NAME", "Take up the terminal, input and ports of a task that was left running",
		func(ctx context.Context, s *cli.Session) error {
			task, err := s.Show(ctx, s.Args[0])
			if err != nil {
				return err
			}
			if !task.GetSummary().GetSingle() {
				return fmt.Errorf("%s is not a task of one subtask; use `sublet logs -f`, `exec` or `forward`", s.Args[0])
			}
			ctx, leave := context.WithCancelCause(ctx)
			defer leave(nil)
			console := OpenConsole(ctx, s, task.GetName(), task.GetRecipe().GetSpec(), task.GetRecipe().GetForward(), leave)
			ended, err := s.Watch(ctx, task.GetName(), client.WatchOptions{
				Wake:   console.Typed,
				Output: func(p *pb.LogPiece) error { return s.WriteLog(p.GetStream(), p.GetData()) },
			})
			if console.Close(); err != nil {
				return cmp.Or(context.Cause(ctx), err)
			}
			s.Tell("%s: %s; `sublet get %[1]s` fetches its files", task.GetName(), ended.GetSummary().GetWords())
			return Failing(ExitOf(ended), nil, s.Printer)
		})
	cmd.Long = cmd.Short + ".\n\nIt prints the output from the start. Leaving does not cancel the task."
	cmd.Flags().Lookup("json").Hidden = true
	return cmd
}

// Console joins this process's input, terminal and ports to a task.
type Console struct {
	// Typed is raised whenever input has been sent.
	Typed chan struct{}
	keys  rawKeys
	stop  context.CancelFunc
}

// OpenConsole calls failed, from another goroutine, if the task cannot be given all its input.
func OpenConsole(ctx context.Context, s *cli.Session, name string, spec *pb.Spec, ports []uint32, failed func(error),
) *Console {
	c := &Console{Typed: make(chan struct{}, 1)}
	ctx, c.stop = context.WithCancel(ctx)
	source, piped := input.Piped(os.Stdin)
	if spec.GetInput() == pb.Input_INPUT_TERMINAL {
		source = client.Input{Reader: os.Stdin, Size: TerminalSize, Resized: followSize(ctx), Sent: c.wake}
		if term.IsTerminal(syscall.Stdin) {
			source.Reader, s.Stdout, s.Stderr = &c.keys, rawScreen{&c.keys, s.Stdout}, wholeLines{s.Stderr}
		}
	} else if !piped {
		source = client.Input{Reader: os.Stdin, Sent: c.wake}
	}
	if spec.GetInput() != pb.Input_INPUT_UNSPECIFIED {
		go func() {
			if err := s.Feed(ctx, name, source); err != nil {
				failed(err)
			}
		}()
	}
	for _, port := range ports {
		go forwardOnceOpen(ctx, s, name, uint16(port))
	}
	return c
}

func (c *Console) wake() {
	select {
	case c.Typed <- struct{}{}:
	default:
	}
}

// Close gives the terminal back.
func (c *Console) Close() {
	c.stop()
	c.keys.restore()
}

// wholeLines starts each of sublet's own remarks at the left of a terminal that may be in raw mode.
type wholeLines struct{ out io.Writer }

func (w wholeLines) Write(p []byte) (int, error) {
	_, err := w.out.Write(bytes.ReplaceAll(p, []byte("\n"), []byte("\r\n")))
	return len(p), err
}

// forwardOnceOpen does not listen before the guest does. That may be on this very machine, and need the same port.
func forwardOnceOpen(ctx context.Context, s *cli.Session, name string, number uint16) {
	const quickest, slowest = 50 * time.Millisecond, 2 * time.Second
	port, err := s.FindPort(ctx, name, number)
	for pause := quickest; err != nil && client.Code(err) != client.Forbidden; pause = min(pause*5/4, slowest) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
			port, err = s.FindPort(ctx, name, number)
		}
	}
	var listener *net.TCPListener
	if err == nil {
		if listener, err = listenLocally(port.Number); err != nil {
			listener, err = listenLocally(0)
		}
	}
	if err == nil {
		s.Remark("sublet: port %d of %s is at http://%s", number, name, listener.Addr())
		port.Admit = ownAccount
		err = port.Forward(ctx, listener, func(err error) { s.Remark("sublet: %v", err) })
	}
	if ctx.Err() == nil {
		s.Remark("sublet: cannot forward port %d: %v", number, err)
	}
}
