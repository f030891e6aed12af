//go:build linux

package supervisor

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/encoding/protodelim"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	recordFormat = 1
	journalFile  = "journal"
	// The journal is written anew once it has grown past both of these.
	minJournal, journalGrowth = 1 << 20, 4
)

// journal is every run's record in one file, where a later record replaces an earlier.
// A file for each would cost more than a brief guest does.
// It is never synced: a record matters only while its processes live, and a power cut ends those.
type journal struct {
	path        string
	file        *os.File
	size, fresh int64
}

func encode(records []*pb.Run) ([]byte, error) {
	var data bytes.Buffer
	for _, record := range records {
		if _, err := protodelim.MarshalTo(&data, record); err != nil {
			return nil, err
		}
	}
	return data.Bytes(), nil
}

// add leaves nothing of what the disk did not take whole, which would hide every record after it.
func (j *journal) add(records ...*pb.Run) error {
	data, err := encode(records)
	if err != nil {
		return err
	}
	if _, err := j.file.WriteAt(data, j.size); err != nil {
		return errors.Join(err, j.file.Truncate(j.size))
	}
	j.size += int64(len(data))
	return nil
}

func (j *journal) overgrown() bool { return j.size > max(minJournal, journalGrowth*j.fresh) }

func (j *journal) rewrite(records []*pb.Run) error {
	// After a failure, the next try waits for it to have grown again.
	j.fresh = j.size
	file, err := os.OpenFile(j.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	next := journal{path: j.path, file: file}
	if err = next.add(records...); err == nil {
		err = os.Rename(file.Name(), j.path)
	}
	if err != nil {
		return errors.Join(err, file.Close())
	}
	_ = j.file.Close() // There is none at first.
	*j, j.fresh = next, next.size
	return nil
}

// openJournal returns the records up to any damage, which it reports as damaged. What is added next goes over that.
func openJournal(dir string) (j *journal, records map[string]*pb.Run, damaged bool, err error) {
	j, records = &journal{path: filepath.Join(dir, journalFile)}, map[string]*pb.Run{}
	data, err := os.ReadFile(j.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, false, err
	}
	rest := bytes.NewReader(data)
	for r := bufio.NewReader(rest); ; j.size = int64(len(data) - rest.Len() - r.Buffered()) {
		record := &pb.Run{}
		err := protodelim.UnmarshalFrom(r, record)
		key := record.GetLaunch().GetKey()
		if damaged = err != nil || key == ""; damaged {
			damaged = !errors.Is(err, io.EOF) || j.size < int64(len(data))
			break
		}
		if record.GetFormat() > recordFormat {
			return nil, nil, false, fmt.Errorf("%s was written by a newer sublet; upgrade this one", j.path)
		}
		if records[key] = record; record.GetForgotten() {
			delete(records, key)
		}
	}
	if j.file, err = os.OpenFile(j.path, os.O_WRONLY|os.O_CREATE, 0o600); err != nil {
		return nil, nil, false, err
	}
	if damaged {
		_ = os.WriteFile(j.path+".damaged", data, 0o600) // It is only for whoever looks into it.
	}
	return j, records, damaged, j.file.Truncate(j.size)
}
