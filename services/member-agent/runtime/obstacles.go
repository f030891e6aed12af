//go:build linux

package runtime

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/runtime/held"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// obstacle says what about its files keeps a guest that stands still from being dumped. It reads after "as".
func (g *Guest) obstacle(ctx context.Context, v reconcile.View, pids []int) error {
	size := proc.Memory(pids, 0) + homeBytes(v.LastGuest)
	eachFile(v.LastGuest.GetLaunch().GetPortable().GetTmp(), func(_ string, info fs.FileInfo) {
		size += uint64(info.Size())
	})
	if err := g.Dir.Member.Disk.Room(size); err != nil {
		return fmt.Errorf("its dump would not fit: %w", err)
	}
	if path := writtenToLayer(v.LastGuest); path != "" {
		return fmt.Errorf("it has changed %.200s in its environment or image, and that would stay behind", path)
	}
	// Only a move has a source to go back to. Any other dump may end as its files alone, which must then be of use.
	if v.Order.GetReader() == "" && v.Order.GetFallsBack() && !fleet.MobilityOf(v.Spec).Insists {
		if torn := rewind.Torn(ctx, g.Dir, v); len(torn) > 0 {
			return fmt.Errorf("it is halfway through writing %s", torn[0])
		}
	}
	return nil
}

// homeBytes is about how much of HOME a dump would hold.
func homeBytes(run *pb.Run) uint64 {
	l := run.GetLaunch()
	home := held.Home{Dirs: []string{l.GetPortable().GetHome(), l.GetView().GetUserHome()}}
	return home.Size(time.Unix(0, run.GetStartedUnix()))
}

// eachFile leaves out what cannot be read.
func eachFile(dir string, do func(name string, info fs.FileInfo)) {
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				do(name, info)
			}
		}
		return nil
	})
}
