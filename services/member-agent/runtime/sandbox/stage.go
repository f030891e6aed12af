//go:build linux

package sandbox

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
	"github.com/sublet/sublet/services/member-agent/layers/lazyfs"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// The stage is a mount namespace that the supervisor makes before a guest's own, with the file systems that the guest
// and the commands beside it must share: two overlays of one directory would not see each other's changes.

// NeedsStage reports whether a launch has any such file system.
func NeedsStage(l *pb.Launch) bool {
	return l.GetView().GetCoveredFile() != "" || len(l.GetView().GetLayers()) > 0
}

// NewStage gives the calling thread, for good, a namespace with a launch's layers mounted, and returns it.
func NewStage(l *pb.Launch) (namespace *os.File, err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, err
	}
	if err := followMachine(); err != nil {
		return nil, err
	}
	for i, layer := range l.GetView().GetLayers() {
		if err := stageLayer(l, layer, staged(l, i)); err != nil {
			return nil, fmt.Errorf("it could not be given %s: %w", layer.GetPath(), err)
		}
	}
	return os.Open("/proc/thread-self/ns/mnt")
}

// JoinStage moves the calling thread, for good, to a namespace from NewStage.
func JoinStage(namespace *os.File) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)
}

func scratch(l *pb.Launch) string { return filepath.Join(filepath.Dir(l.GetPath()), "overlay") }

func staged(l *pb.Launch, layer int) string { return filepath.Join(scratch(l), strconv.Itoa(layer)) }

func ownerOf(l *pb.Launch) content.Owner {
	if l.GetUid() == 0 {
		return content.Owner{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
	}
	return content.Owner{UID: l.GetUid(), GID: l.GetGid()}
}

func stageLayer(l *pb.Launch, layer *pb.ShownLayer, at string) error {
	if err := os.MkdirAll(at, 0o700); err != nil {
		return err
	}
	var server int
	var err error
	if layer.GetArriving() {
		server, err = lazyfs.Mount(layer.GetDir(), at, ownerOf(l))
	} else if err = unix.Mount(index.Files(layer.GetDir()), at, "", unix.MS_BIND, ""); err == nil {
		err = makeReadOnly(at)
	}
	if err == nil && layer.GetWritten() != "" {
		err = makeWritable(l, layer, at)
	}
	// It works for a guest. Until now the supervisor itself has been waiting for its answers.
	if server != 0 {
		proc.Idle.Set([]int{server}, l.GetCpus())
	}
	return err
}

// Written is where, in a layer's directory for that, an overlay keeps what has been written.
func Written(dir string) string { return filepath.Join(dir, "upper") }

var escapeOption = strings.NewReplacer(`\`, `\\`, ",", `\,`, ":", `\:`).Replace

// makeWritable covers a layer with an overlay, since programs write into their environment.
func makeWritable(l *pb.Launch, layer *pb.ShownLayer, at string) error {
	upper, work, owner := Written(layer.GetWritten()), filepath.Join(layer.GetWritten(), "work"), ownerOf(l)
	// It must be new, as a guest may have left links in an old one.
	err := cmp.Or(os.MkdirAll(layer.GetWritten(), 0o700), os.Mkdir(upper, 0o755), os.Mkdir(work, 0o700))
	if err == nil && layer.GetPath() == "/" {
		err = prepareImage(upper)
	}
	if err == nil {
		err = content.Give(upper, owner)
	}
	if err != nil {
		return err
	}
	lower := escapeOption(at)
	if layer.GetSetupWrote() != "" {
		lower = escapeOption(Written(layer.GetSetupWrote())) + ":" + lower
	}
	// Without volatile, the end of each run would wait for all that is dirty on the member's disk.
	options := fmt.Sprintf("userxattr,volatile,index=off,xino=auto,lowerdir=%s,upperdir=%s,workdir=%s",
		lower, escapeOption(upper), escapeOption(work))
	if err := unix.Mount("layer", at, "overlay", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		const needs = "Linux 5.11 or later, and a SUBLET_HOME on a local disk"
		return fmt.Errorf("mounting an overlay, which needs %s: %w", needs, err)
	}
	return nil
}
