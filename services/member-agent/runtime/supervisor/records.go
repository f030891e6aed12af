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
	"github.com/sublet/sublet/services/member-agent/proc"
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

// Tag returns the tag of the keeper that uses dir, or 0 before its first start.
func Tag(dir string) proc.Tag {
	text, _ := os.ReadFile(filepath.Join(dir, "tag"))
	if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil && proc.Tag(n).Valid() {
		return proc.Tag(n)
	}
	return 0
}

// loadTag keeps one tag across restarts, so that a keeper recognises its predecessor's guests.
func loadTag(dir string) (proc.Tag, error) {
	if tag := Tag(dir); tag != 0 {
		return tag, nil
	}
	tag := proc.NewKeeperTag()
	return tag, home.WriteFile(filepath.Join(dir, "tag"), fmt.Appendln(nil, uint64(tag)))
}

func (k *keeper) records() (records []*pb.Run) {
	for _, r := range k.runs {
		records = append(records, r.record())
	}
	return records
}

func (k *keeper) forget(keys []string) (err error) {
	var gone []*pb.Run
	for _, key := range keys {
		if r := k.runs[key]; r.isEnded() {
			if delete(k.runs, key); r.GetOutputBytes() > 0 {
				err = errors.Join(err, os.RemoveAll(RunDir(k.dir, key)))
			}
			gone = append(gone, &pb.Run{Format: recordFormat, Launch: &pb.Launch{Key: key}, Forgotten: true})
		}
	}
	return errors.Join(err, k.note(gone...))
}

func (k *keeper) note(records ...*pb.Run) error {
	err := k.journal.add(records...)
	if k.journal.overgrown() {
		err = errors.Join(err, k.journal.rewrite(k.records()))
	}
	return err
}

// recover takes over from an earlier keeper. Guests that outlived it have lost their output pipes and
// their parent, so they are asked to save and stop, and the leader starts them again.
func (k *keeper) recover() error {
	journal, records, damaged, err := openJournal(k.dir)
	if err != nil {
		return err
	}
	if k.journal = journal; damaged {
		k.log.Warn("setting aside the damaged end of the journal", "in", journal.path+".damaged")
	}
	dirs, _ := os.ReadDir(RunDir(k.dir, "")) // Nothing has been printed yet.
	for _, dir := range dirs {
		if records[dir.Name()] == nil {
			_ = os.RemoveAll(RunDir(k.dir, dir.Name())) // The next keeper tries again.
		}
	}
	known := map[proc.Tag]bool{k.tag: true}
	for key, record := range records {
		r := &run{Run: record}
		k.runs[key], known[r.tag()] = r, true
		if r.GetEnded() {
			continue
		}
		k.living.Add(1)
		r.StopAt, r.OutputBytes = 0, spooledBytes(RunDir(k.dir, key))
		switch {
		case r.GetBootId() != k.bootID:
			k.stop(r, "ended when its machine restarted")
		case r.GetLaunch().GetLeaseUntil() != 0:
			// Nobody knows how much of its lease is left.
			k.interrupt(r, "was killed, as its keeper died", -r.GetLaunch().GetStop().GetGrace().AsDuration())
		default:
			k.stop(r, "was stopped, as its keeper died")
		}
	}
	found, err := k.finder.Find()
	for tag, pids := range found {
		for _, pid := range pids {
			if tag.Keeper() == k.tag && !known[tag] {
				proc.Signal(pid, tag, syscall.SIGKILL)
			}
		}
	}
	return err
}
