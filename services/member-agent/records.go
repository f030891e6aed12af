//go:build linux

package agent

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/calibrate"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/home"
)

// readRecord leaves the record empty if its file is missing or damaged. A damaged file is set aside and reported,
// since everything in one can be learnt again from the leader.
func (a *agent) readRecord(path string, into home.Record) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	err := home.ReadRecord(path, into)
	if into.GetFormat() > home.Format || err == nil && into.GetFormat() > 0 {
		return err
	}
	proto.Reset(into)
	a.Log.Warn("setting aside a damaged record", "file", path)
	return os.Rename(path, path+".damaged")
}

// findSpeed measures the cores when the member joins, and again only on another processor, so that a restart of its
// agent changes no score.
func (a *agent) findSpeed() *pb.SpeedRecord {
	path, processor, kept := filepath.Join(a.Dir, "speed.json"), calibrate.Processor(), &pb.SpeedRecord{}
	// Cores that have no name are compared with no other machine's.
	processor = cmp.Or(processor, a.instance.machine)
	if a.readRecord(path, kept) == nil && kept.GetFormat() > 0 && kept.GetProcessor() == processor {
		return kept
	}
	measured := &pb.SpeedRecord{Format: home.Format, Processor: processor, CoreSpeed: calibrate.Cores()}
	if err := home.WriteRecord(path, measured); err != nil {
		a.Log.Warn("cannot keep the speed of the cores, so they are measured again at the next start", "error", err)
	}
	return measured
}
