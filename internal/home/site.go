package home

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Format is the layout of a home's records that this release writes.
const Format = 1

// Record is a small file of a home.
type Record interface {
	proto.Message
	GetFormat() uint32
}

// ReadRecord leaves the record as it is if there is no such file.
func ReadRecord(path string, into Record) error {
	text, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, into); err != nil {
		return fmt.Errorf("%s is damaged (%w); mend it, or put it back from a backup", path, err)
	}
	if into.GetFormat() > Format {
		return fmt.Errorf("%s has format %d and this release reads %d; upgrade sublet", path, into.GetFormat(), Format)
	}
	return nil
}

// WriteRecord writes one that people can read.
func WriteRecord(path string, record Record) error {
	text, err := protojson.MarshalOptions{UseProtoNames: true, Multiline: true}.Marshal(record)
	if err != nil {
		return err
	}
	return WriteFile(path, append(text, '\n'))
}

func (h Home) siteFile() string { return filepath.Join(string(h), "site.json") }

func (h Home) siteLock() string { return filepath.Join(string(h), "site.lock") }

// Site says how the bus is found. It is empty in a home that has no fleet.
func (h Home) Site() (*pb.Site, error) {
	site := &pb.Site{}
	return site, ReadRecord(h.siteFile(), site)
}

// EditSite changes the site, under a lock, since every process that is connected may learn of a server.
func (h Home) EditSite(change func(*pb.Site)) error {
	lock := flock.New(h.siteLock())
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	site, err := h.Site()
	if err != nil {
		return err
	}
	edited := proto.CloneOf(site)
	if change(edited); proto.Equal(site, edited) {
		return nil
	}
	edited.Format = Format
	return WriteRecord(h.siteFile(), edited)
}
