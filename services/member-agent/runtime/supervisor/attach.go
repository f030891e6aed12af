//go:build linux

package supervisor

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// ErrNoGuest means that the guest beside which a command was to run is parked, is stopping or has ended.
var ErrNoGuest error = refusal{"its guest is not running", syscall.ESRCH}

// Attach launches a command that has an attachment, and returns the other ends of its stdin, stdout and stderr,
// or only its terminal's. It returns none for a run that ended before it had any.
func (c *Client) Attach(l *pb.Launch) (ends []*os.File, err error) {
	return c.callForFiles(func(replyTo string) *pb.KeeperRequest {
		l.Attachment.Socket = replyTo
		return &pb.KeeperRequest{Request: &pb.KeeperRequest_Attach{Attach: l}}
	})
}

// callForFiles takes them by a socket of their own, on which the supervisor need not wait for an agent that may
// be frozen.
func (c *Client) callForFiles(request func(replyTo string) *pb.KeeperRequest) ([]*os.File, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(socket) }()
	name := rand.Text() + ".sock"
	if err := atSocket(c.Dir, name, func(at unix.Sockaddr) error { return unix.Bind(socket, at) }); err != nil {
		return nil, err
	}
	defer func() { _ = os.Remove(filepath.Join(c.Dir, name)) }()
	if err := c.call(request(name)); err != nil {
		return nil, err
	}
	return receiveEnds(socket)
}

func atSocket(dir, name string, use func(unix.Sockaddr) error) error {
	_, err := proc.AtSocket(dir, name, func(path string) (any, error) { return nil, use(&unix.SockaddrUnix{Name: path}) })
	return err
}

func receiveEnds(socket int) (ends []*os.File, err error) {
	const fdBytes = 4
	control := make([]byte, unix.CmsgSpace(3*fdBytes))
	_, n, flags, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message) // The supervisor sends nothing else.
		for _, fd := range fds {
			err = errors.Join(err, unix.SetNonblock(fd, true))
			ends = append(ends, os.NewFile(uintptr(fd), "attachment"))
		}
	}
	if flags&unix.MSG_CTRUNC != 0 {
		err = unix.EMFILE
	}
	if err != nil {
		closeAll(ends)
		return nil, err
	}
	return ends, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// attach decides in the loop that also stops guests, so that no command can start behind a stop's back.
func (s *supervisor) attach(l *pb.Launch) (*run, error) {
	guest := s.runs[l.GetAttachment().GetGuest()]
	if guest == nil || guest.GetEnded() || guest.stopping() || guest.GetParking() != nil {
		return nil, ErrNoGuest
	}
	r, err := s.launch(l)
	if err == nil {
		r.caller, guest.attached = s.agent, append(guest.attached, r)
	}
	return r, err
}

// connectToAgent returns the child's stdin, stdout and stderr, having sent the agent their other ends.
func (s *supervisor) connectToAgent(l *pb.Launch) ([]*os.File, error) {
	files, ends, err := openEnds(l.GetAttachment())
	defer closeAll(ends)
	if err != nil {
		return files, fmt.Errorf("it could not be given its input and output: %w", err)
	}
	for _, f := range files {
		if l.GetUid() != 0 {
			_ = f.Chown(int(l.GetUid()), int(l.GetGid())) // Only opening it anew, as /dev/stdout, needs this.
		}
	}
	return files, s.sendFiles(l.GetAttachment().GetSocket(), ends)
}

// sendFiles answers callForFiles.
func (s *supervisor) sendFiles(replyTo string, files []*os.File) error {
	var fds []int
	for _, f := range files {
		fds = append(fds, int(f.Fd()))
	}
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(socket) }()
	return atSocket(s.dir, replyTo, func(at unix.Sockaddr) error {
		return unix.Sendmsg(socket, []byte{0}, unix.UnixRights(fds...), at, 0)
	})
}

func openEnds(a *pb.Attachment) (child, agent []*os.File, err error) {
	if a.GetRows() != 0 {
		master, terminal, err := pty.Open()
		if err != nil {
			return nil, nil, err
		}
		a.Terminal = terminal.Name()
		return []*os.File{terminal, terminal, terminal}, []*os.File{master},
			pty.Setsize(master, &pty.Winsize{Rows: uint16(a.GetRows()), Cols: uint16(a.GetColumns())})
	}
	for fd := range 3 {
		theirs, ours, err := os.Pipe()
		if err != nil {
			return child, agent, err
		}
		if fd != unix.Stdin {
			theirs, ours = ours, theirs
		}
		child, agent = append(child, theirs), append(agent, ours)
	}
	return child, agent, nil
}

func (r *run) tendAttached(agent *link) {
	if r.caller != nil && r.caller != agent {
		r.stop("was stopped, as its agent has gone")
	}
	if r.attached = slices.DeleteFunc(r.attached, (*run).isEnded); r.stopping() {
		for _, other := range r.attached {
			other.stop("was stopped, as its guest " + r.GetDetail())
		}
	}
}

// killAttached takes the rest of their grace from the commands beside a guest that has no process left,
// and reports whether there are any. The guest's end waits for theirs, since it tells the agent that nothing can write
// to the directory any more.
func (r *run) killAttached(now time.Duration) bool {
	for _, other := range r.attached {
		other.killAt = min(other.killAt, now)
	}
	return len(r.attached) > 0
}
