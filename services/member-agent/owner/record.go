//go:build linux

package owner

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (d *Desk) termsFile() string { return filepath.Join(d.cfg.Dir, "lending.json") }

// readTerms takes a damaged record for a reclaim, since it may have held one.
func (d *Desk) readTerms() error {
	d.record = &pb.LendingRecord{}
	err := home.ReadRecord(d.termsFile(), d.record)
	if _, unread := errors.AsType[*fs.PathError](err); unread || d.record.GetFormat() > home.Format {
		return err
	}
	_, errHours := units.ParseHours(d.record.GetTerms().GetHours())
	if err = cmp.Or(err, errHours); err != nil {
		d.cfg.Log.Warn("the owner's terms cannot be read, so the member is reclaimed until `sublet lend` sets them again", "error", err)
		d.record, d.unsaved = &pb.LendingRecord{Reclaims: []*pb.Reclaim{{}}}, true
		// The damaged file stays in place until it is replaced, so that a crash in between does not lend the member.
		_ = os.Remove(d.termsFile() + ".damaged")
		_ = os.Link(d.termsFile(), d.termsFile()+".damaged")
	}
	d.record.Format, d.record.Terms = home.Format, cmp.Or(d.record.GetTerms(), &pb.Lending{})
	return nil
}

func (d *Desk) saveTerms() error {
	d.saving.Lock()
	defer d.saving.Unlock()
	d.mu.Lock()
	record, unsaved := proto.CloneOf(d.record), d.unsaved
	d.unsaved = false
	d.mu.Unlock()
	if !unsaved {
		return nil
	}
	err := home.WriteRecord(d.termsFile(), record)
	if err != nil {
		d.mu.Lock()
		d.unsaved = true
		d.mu.Unlock()
	}
	return err
}
