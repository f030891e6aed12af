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

func (srv *Server) termsFile() string { return filepath.Join(srv.cfg.Dir, "lending.json") }

// readTerms takes a damaged record for a reclaim, since it may have held one.
func (srv *Server) readTerms() error {
	srv.record = &pb.LendingRecord{}
	err := home.ReadRecord(srv.termsFile(), srv.record)
	if _, unread := errors.AsType[*fs.PathError](err); unread || srv.record.GetFormat() > home.Format {
		return err
	}
	_, errHours := units.ParseHours(srv.record.GetTerms().GetHours())
	if err = cmp.Or(err, errHours); err != nil {
		srv.cfg.Log.Warn("the owner's terms cannot be read, so the member is reclaimed until `sublet lend` sets them again",
			"error", err)
		srv.record, srv.unsaved = &pb.LendingRecord{Reclaims: []*pb.Reclaim{{}}}, true
		// The damaged file stays in place until it is replaced, so that a crash in between does not lend the member.
		_ = os.Remove(srv.termsFile() + ".damaged")
		_ = os.Link(srv.termsFile(), srv.termsFile()+".damaged")
	}
	srv.record.Format, srv.record.Terms = home.Format, cmp.Or(srv.record.GetTerms(), &pb.Lending{})
	return nil
}

func (srv *Server) saveTerms() error {
	srv.saving.Lock()
	defer srv.saving.Unlock()
	srv.mu.Lock()
	record, unsaved := proto.CloneOf(srv.record), srv.unsaved
	srv.unsaved = false
	srv.mu.Unlock()
	if !unsaved {
		return nil
	}
	err := home.WriteRecord(srv.termsFile(), record)
	if err != nil {
		srv.mu.Lock()
		srv.unsaved = true
		srv.mu.Unlock()
	}
	return err
}
