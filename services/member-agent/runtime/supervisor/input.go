//go:build linux

package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/creack/pty"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// A guest's input is the supervisor's, like its output, so that only its user can end it. If the end came with a lost
// connection or a restart of the agent, the guest would take a part for the whole.

// inputAwaitedFor is how long a guest may wait for piped input that nobody is there to give.
const inputAwaitedFor = 10 * time.Minute

var errNoInputs = errors.New("its member's supervisor is from a release that gives guests no input; " +
	"run it with `< /dev/null`, or drain that member and restart its agent")

// input is our side of a guest's pipe or terminal. Its methods allow a nil receiver, for a run that has neither.
type input struct {
	// into takes the bytes, and never blocks. from is the pipe's other end, which shows how many are unread, or -1.
	into, from int
	fedAt      time.Duration
}

// Feed gives a guest some input, and says how far that has got.
func (c *Client) Feed(feed *pb.Feed) (*pb.InputState, error) {
	if err := c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Feed{Feed: feed}}); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.runs[feed.GetKey()].GetInput(), nil
}

func duplicate(f *os.File) (int, error) { return unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0) }

// openPipe returns the guest's end. A process that is restored carries on from the last byte that it had read.
func (r *run) openPipe(l *pb.Launch) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	r.input = &input{into: ends[1], from: ends[0], fedAt: proc.Now()}
	r.Input = proto.CloneOf(cmp.Or(l.GetPortable().GetImage().GetInput(), &pb.InputState{}))
	theirs, err := unix.FcntlInt(uintptr(ends[0]), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(ends[1], true)
	if r.GetInput().GetEnded() {
		r.endInput()
	}
	return os.NewFile(uintptr(theirs), "input"), err
}

// openTerminal returns the guest's end, and has what is shown there spooled as its stdout.
func (r *run) openTerminal(l *pb.Launch) (*os.File, error) {
	master, terminal, err := pty.Open()
	if err != nil {
		return nil, err
	}
	defer master.Close()
	keys, errKeys := duplicate(master)
	screen, errScreen := duplicate(master)
	r.input, r.Input = &input{into: keys, from: -1}, &pb.InputState{}
	if err := errors.Join(errKeys, errScreen, unix.SetNonblock(keys, true)); err != nil {
		return nil, errors.Join(err, terminal.Close(), unix.Close(screen))
	}
	r.input.resize(cmp.Or(l.GetWindow().GetRows(), 24), cmp.Or(l.GetWindow().GetColumns(), 80))
	r.spool.follow(os.NewFile(uintptr(screen), "terminal"), pb.LogStream_LOG_STREAM_STDOUT, newMask(l.GetMasked()))
	// The sandbox then gives it a name, and makes it the command's controlling terminal.
	l.Attachment = &pb.Attachment{Terminal: terminal.Name()}
	return terminal, nil
}

func (in *input) resize(rows, columns uint32) {
	size := &unix.Winsize{Row: uint16(rows), Col: uint16(columns)}
	_ = unix.IoctlSetWinsize(in.into, unix.TIOCSWINSZ, size) // A pipe has no size.
}

func (in *input) close() {
	if in != nil {
		_, _ = unix.Close(in.into), unix.Close(in.from) // Either may be -1.
		in.into, in.from = -1, -1
	}
}

// feed writes as much as there is room for. A guest that is parked gets nothing, so that its dump can say where it was.
func (r *run) feed(f *pb.Feed) error {
	if r == nil || r.GetEnded() || r.stopping() || r.input == nil {
		return ErrNoGuest
	}
	in, state, data, piped := r.input, r.GetInput(), f.GetData(), r.input.from >= 0
	if piped && (state.GetGiven() > 0 || state.GetEnded()) && state.GetSource() != f.GetSource() {
		return fmt.Errorf("it has been given input by another command: %w", syscall.EBUSY)
	}
	if in.fedAt, state.Source = proc.Now(), f.GetSource(); f.GetRows() > 0 {
		in.resize(f.GetRows(), f.GetColumns())
	}
	if piped {
		defer r.countRead()
		if f.GetOffset() > state.GetGiven() {
			return errors.New("some of its input is missing")
		}
		data = data[min(state.GetGiven()-f.GetOffset(), uint64(len(data))):]
	}
	if r.GetParking() != nil || state.GetEnded() {
		return nil
	}
	n, _ := unix.Write(in.into, data) // It is full, or the terminal has been closed.
	if state.Given += uint64(max(n, 0)); piped && f.GetEnd() && max(n, 0) == len(data) {
		r.endInput()
	}
	return nil
}

func (r *run) endInput() {
	_ = unix.Close(r.input.into) // Nothing is buffered.
	r.input.into, r.Input.Ended = -1, true
}

func (r *run) countRead() {
	if unread, err := unix.IoctlGetInt(r.input.from, unix.TIOCINQ); err == nil {
		r.Input.Read = r.GetInput().GetGiven() - min(uint64(unread), r.GetInput().GetGiven())
	}
}

// tendInput fails a guest that is waiting for the rest of its input long after its user has gone. One that never reads
// is left to run.
func (r *run) tendInput(pids []int, now time.Duration) {
	in := r.input
	if in == nil || in.from < 0 || r.GetInput().GetEnded() || r.stopping() || now-in.fedAt < inputAwaitedFor {
		return
	}
	pipe, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", in.from)) // Then no process is found to read it.
	if slices.ContainsFunc(pids, func(pid int) bool { return proc.Reading(pid, pipe) }) {
		r.end(&pb.StopRun{ExitCode: 1, Why: "was stopped, as the command that gave it its input has gone"})
	}
}
