//go:build linux

package keeper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/proc"
)

const (
	recordFormat = 1
	recordFile   = "run.json"
	sentFile     = "sent"
)

// RunDir holds one run's record and output.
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

// save is atomic but not synced. A record matters only while its processes live, and a power cut ends those.
func (k *keeper) save(r *run) error {
	dir := RunDir(k.dir, r.GetLaunch().GetKey())
	data, err := bus.Encode(r.record())
	if err != nil {
		return err
	}
	path := filepath.Join(dir, recordFile)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(path+".new", data, 0o600)); err != nil {
		return err
	}
	// Renaming over a file makes ext4 flush it, which would cost a move milliseconds of its gap.
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.Rename(path+".new", path)
}

// recover takes over from an earlier keeper. Guests that outlived it have lost their output pipes and
// their parent, so they are asked to save and stop, and the leader starts them again.
func (k *keeper) recover() error {
	dirs, err := os.ReadDir(RunDir(k.dir, ""))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	known := map[proc.Tag]bool{k.tag: true}
	for _, dir := range dirs {
		r, err := k.load(dir.Name())
		if err != nil {
			return err
		}
		if r == nil {
			continue
		}
		k.runs[dir.Name()], known[r.tag()] = r, true
		if r.GetEnded() {
			continue
		}
		k.living.Add(1)
		r.StopAt, r.OutputBytes = 0, spooledBytes(RunDir(k.dir, dir.Name()))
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

// load returns nil for a damaged record, which it sets aside.
func (k *keeper) load(key string) (*run, error) {
	dir, r := RunDir(k.dir, key), &run{Run: &pb.Run{}}
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	if err == nil {
		err = bus.Decode(data, r.Run)
	}
	if r.GetFormat() > recordFormat {
		return nil, fmt.Errorf("%s was written by a newer sublet; upgrade this one", dir)
	}
	if err == nil && r.GetLaunch().GetKey() == key {
		return r, nil
	}
	aside := filepath.Join(k.dir, "damaged")
	k.log.Warn("setting aside a damaged record", "run", key, "in", aside, "error", err)
	return nil, errors.Join(os.RemoveAll(aside), os.Rename(dir, aside))
}
