//go:build linux

package runtime

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// TryCRIU finds out whether processes can be moved here, with a confined one if others' could be.
func (m *Machine) TryCRIU(ctx context.Context) {
	dir := filepath.Join(m.Users.Dir, "trial")
	err := m.CRIU.Try(ctx, func() (*pb.Launch, error) {
		u := user{name: "trial", home: filepath.Join(dir, "home"), owner: &content.Owner{}}
		if m.CRIU.Facts().GetOthers() {
			u.confinement, u.owner = m.Users.Confinement, &content.Owner{UID: trialUID, GID: trialUID}
		}
		work, tmp := filepath.Join(dir, "work"), filepath.Join(dir, "tmp")
		l := &pb.Launch{Path: work, Portable: &pb.Portable{Work: work, Home: u.home, Tmp: tmp, Privilege: u.privilege()}}
		u.enclose(l, tmp, m.Users.Private)
		return l, errors.Join(content.RemoveAll(dir), u.makeDir(u.home), u.makeDir(work), u.makeDir(tmp))
	})
	if err = errors.Join(err, content.RemoveAll(dir)); err != nil {
		m.Users.Log.Warn("this member cannot move every process; `sublet doctor` has the remedy", "why", err)
	}
}
