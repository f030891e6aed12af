//go:build linux

package sandbox

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// nameGuest puts the guest's user and group first in its own copies of /etc/passwd and /etc/group. Without a name,
// ssh, git and Python's getpass refuse to run. Under an agent that is not root, the ids are the agent's.
func nameGuest(l *pb.Launch) {
	uid, gid, user, home := int(l.GetUid()), int(l.GetGid()), l.GetSandbox().GetUser(), l.GetSandbox().GetHome()
	if uid == 0 {
		uid, gid = os.Geteuid(), os.Getegid()
	}
	if l.GetView() != nil {
		home = HomePath
	}
	for file, entry := range map[string]string{
		"/etc/passwd": fmt.Sprintf("%s:x:%d:%d:guest of sublet:%s:/bin/sh\n", user, uid, gid, home),
		"/etc/group":  fmt.Sprintf("%s:x:%d:\n", user, gid),
	} {
		known, _ := os.ReadFile(file) // Then there is nothing to mount on either.
		if copied := "/dev/." + filepath.Base(file); os.WriteFile(copied, append([]byte(entry), known...), 0o644) == nil {
			_ = unix.Mount(copied, file, "", unix.MS_BIND, "") // Most programs do without.
		}
	}
}
