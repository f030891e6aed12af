//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/cgroup"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const sentFile = "sent"

// RunDir holds one run's output, if it has any.
func RunDir(dir, key string) string { return filepath.Join(dir, "runs", key) }

// Sent returns how much of a run's output its agent has had stored. Without a record of that, everything is sent again.
func Sent(runDir string) uint64 {
	text, _ := os.ReadFile(filepath.Join(runDir, sentFile))
	offset, _ := strconv.ParseUint(string(text), 10, 64)
	return offset
}

// RecordSent writes in place, as offsets only grow longer: truncating a file makes ext4 flush it.
func RecordSent(runDir string, offset uint64) {
	if f, err := os.OpenFile(filepath.Join(runDir, sentFile), os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
		_, _ = fmt.Fprint(f, offset)
		_ = f.Close()
	}
}

// Tag returns the tag of the supervisor that uses dir, or 0 before its first start.
func Tag(dir string) proc.Tag {
	text, _ := os.ReadFile(filepath.Join(dir, "tag"))
	if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil && proc.Tag(n).Valid() {
		return proc.Tag(n)
	}
	return 0
}

// loadTag keeps one tag across restarts, so that a supervisor recognises its predecessor's guests.
func loadTag(dir string) (proc.Tag, error) {
	if tag := Tag(dir); tag != 0 {
		return tag, nil
	}
	tag := proc.NewSupervisorTag()
	return tag, home.WriteFile(filepath.Join(dir, "tag"), fmt.Appendln(nil, uint64(tag)))
}

func (s *supervisor) records() (records []*pb.Run) {
	for _, r := range s.runs {
		records = append(records, r.record())
	}
	return records
}

func (s *supervisor) forget(keys []string) (err error) {
	var gone []*pb.Run
	for _, key := range keys {
		if r := s.runs[key]; r.isEnded() {
			if delete(s.runs, key); r.GetOutputBytes() > 0 {
				err = errors.Join(err, os.RemoveAll(RunDir(s.dir, key)))
			}
			gone = append(gone, &pb.Run{Format: recordFormat, Launch: &pb.Launch{Key: key}, Forgotten: true})
		}
	}
	return errors.Join(err, s.note(gone...))
}

func (s *supervisor) note(records ...*pb.Run) error {
	err := s.journal.add(records...)
	if s.journal.overgrown() {
		err = errors.Join(err, s.journal.rewrite(s.records()))
	}
	return err
}

// recover takes over from an earlier supervisor. Guests that outlived it have lost their output pipes and
// their parent, so they are asked to save and stop, and the leader starts them again.
func (s *supervisor) recover() error {
	journal, records, damaged, err := openJournal(s.dir)
	if err != nil {
		return err
	}
	if s.journal = journal; damaged {
		s.log.Warn("setting aside the damaged end of the journal", "in", journal.path+".damaged")
	}
	dirs, _ := os.ReadDir(RunDir(s.dir, "")) // Nothing has been printed yet.
	for _, dir := range dirs {
		if records[dir.Name()] == nil {
			_ = os.RemoveAll(RunDir(s.dir, dir.Name())) // The next supervisor tries again.
		}
	}
	known := map[proc.Tag]bool{s.tag: true}
	for key, record := range records {
		r := s.track(record)
		known[r.tag()] = true
		if r.GetEnded() {
			continue
		}
		s.living.Add(1)
		if r.GetBootId() == s.bootID {
			r.groups.idle = cgroup.Recorded(r.GetCgroup())
			r.groups.idle.Thaw()
		}
		r.StopAt, r.OutputBytes = 0, spooledBytes(RunDir(s.dir, key))
		switch {
		case r.GetBootId() != s.bootID:
			r.stop("ended when its machine restarted")
		case r.GetLaunch().GetLeaseUntil() != 0:
			// Nobody knows how much of its lease is left.
			r.interrupt("was killed, as its supervisor died", -r.GetLaunch().GetStop().GetGrace().AsDuration())
		default:
			r.stop("was stopped, as its supervisor died")
		}
	}
	found, err := s.finder.Find()
	for tag, pids := range found {
		for _, pid := range pids {
			if tag.Supervisor() == s.tag && !known[tag] {
				proc.Signal(pid, tag, syscall.SIGKILL)
			}
		}
	}
	return err
}
