//go:build linux

package agent

import (
	"errors"
	"io/fs"
	"os"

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
