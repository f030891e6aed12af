//go:build linux

package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
)

const recordFormat = 1

type record interface {
	proto.Message
	GetFormat() uint32
}

// readRecord leaves the record empty if its file is missing or damaged. A damaged file is set aside and reported,
// since everything in one can be learnt again from the leader.
func (a *agent) readRecord(path string, into record) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = bus.Decode(data, into)
	}
	if into.GetFormat() > recordFormat {
		return fmt.Errorf("%s has format %d and this release reads %d; upgrade sublet", path, into.GetFormat(), recordFormat)
	}
	if err == nil && into.GetFormat() > 0 {
		return nil
	}
	proto.Reset(into)
	a.Log.Warn("setting aside a damaged record", "file", path, "error", err)
	return os.Rename(path, path+".damaged")
}

func writeRecord(path string, r record) error {
	data, err := bus.Encode(r)
	if err != nil {
		return err
	}
	return home.WriteFile(path, data)
}
