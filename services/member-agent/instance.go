//go:build linux

package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

var errCopy = errors.New("this home is a copy")

// instance is this directory in this boot. Its agent holds the lock there, so the last one with the same id has ended.
type instance struct {
	id, machine string
	// accepted is closed once a leader has taken it for the member. Until then, what is sent to that name is not its own.
	accepted            chan struct{}
	accepting, toldWait sync.Once
}

func instanceFile(dir string) string { return filepath.Join(dir, "instance.json") }

func shortSum(data []byte) string { return content.Sum(data).String()[:32] }

func (a *agent) findInstance() error {
	if err := a.refuseKnownCopy(); err != nil {
		return err
	}
	if home.OnNetwork(a.Dir) {
		if err := home.Bind(a.Dir, home.ThisMachine()); err != nil {
			return err
		}
	}
	var dir unix.Stat_t
	record := &pb.InstanceRecord{}
	if err := errors.Join(unix.Stat(a.Dir, &dir), a.readRecord(instanceFile(a.Dir), record)); err != nil {
		return err
	}
	machine, _ := os.ReadFile("/etc/machine-id") // Machines without one all look alike.
	i := &a.instance
	i.id = shortSum(fmt.Appendln(nil, proc.BootID(), dir.Dev, dir.Ino))
	i.machine, i.accepted = shortSum(fmt.Appendln(nil, "sublet", bytes.TrimSpace(machine))), make(chan struct{})
	if record.GetAccepted() == i.id {
		i.accepting.Do(func() { close(i.accepted) })
	}
	return nil
}

func (a *agent) accept() {
	a.instance.accepting.Do(func() {
		close(a.instance.accepted)
		// No beat waits for the disk.
		a.running.Go(func() { a.recordInstance(&pb.InstanceRecord{Accepted: a.instance.id}) })
	})
}

func (a *agent) isAccepted() bool {
	select {
	case <-a.instance.accepted:
		return true
	default:
		return false
	}
}

// onceAccepted holds back something that listens or speaks as the member.
func (a *agent) onceAccepted(ctx context.Context, run func() error) func() error {
	return func() error {
		select {
		case <-a.instance.accepted:
			return run()
		case <-ctx.Done():
			return nil
		}
	}
}

func (a *agent) recordInstance(record *pb.InstanceRecord) {
	record.Format = home.Format
	if err := home.WriteRecord(instanceFile(a.Dir), record); err != nil {
		a.Log.Warn("cannot record whether this is the member or a copy of it", "error", err)
	}
}

// findCopy reports whether a member's directory is known to be a copy, and of which supervisor's if that is on this
// machine. A refusal stands, or a copy that is started over and over would slip in while the member reboots.
func findCopy(dir string, credentials []byte) (original string, copied bool) {
	if original = supervisor.Original(supervisorDir(dir)); original != "" {
		return original, true
	}
	record := &pb.InstanceRecord{}
	if home.ReadRecord(instanceFile(dir), record) != nil || record.GetRefused() != shortSum(credentials) {
		return "", false
	}
	if original = record.GetOriginal(); original == "" {
		return "", true
	}
	// With the original gone, the home has only been moved.
	theirs, err := os.Stat(original)
	own, _ := os.Stat(supervisorDir(dir)) // Then they differ.
	return original, err == nil && !os.SameFile(own, theirs)
}

// IsCopy reports whether a member's directory is known to be a copy of one that is in use.
func IsCopy(dir string, credentials []byte) bool {
	_, copied := findCopy(dir, credentials)
	return copied
}

func (a *agent) refuseKnownCopy() error {
	if original, copied := findCopy(a.Dir, a.Identity.Credentials); copied {
		return a.refuseCopy(original)
	}
	return nil
}

func (a *agent) refuseCopy(original string) error {
	a.recordInstance(&pb.InstanceRecord{Refused: shortSum(a.Identity.Credentials), Original: original})
	where, enrol := "elsewhere", "give this agent another --name"
	if original != "" {
		where = "from " + filepath.Dir(original)
	}
	if a.Enrolled {
		enrol = "run `sublet leave --purge` here, which leaves the original alone, and then `sublet join TOKEN`, " +
			"with a token from an admin's `sublet invite member NAME`"
	}
	return fmt.Errorf("%w of the member %s, which already runs %s\nto enrol it as a member of its own, %s",
		errCopy, a.name, where, enrol)
}
