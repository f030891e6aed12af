//go:build linux

// Package lazyfs shows a layer that is still arriving, with FUSE.
//
// Each mount has a process of its own, which ends with it and owes nothing to the agent's life. It answers for names
// from the layer's index, and reads what has arrived from the layer's plain files. For the rest it asks whichever
// agent is listening, and waits.
package lazyfs

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// Argument is the first argument with which the program must call Main on the others.
const Argument = "--as-layer"

const device = "/dev/fuse"

// Possible says why this process could not use Mount, if so. It needs the right to mount, and mounts nothing.
func Possible() error {
	f, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	context, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return fmt.Errorf("mounting FUSE: %w", err)
	}
	return unix.Close(context)
}

// Mount shows the layer in dir at a directory, in the calling thread's mount namespace, and returns the id of the
// child that serves it. The caller must reap that.
func Mount(dir, at string, owner content.Owner) (pid int, err error) {
	fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &os.PathError{Op: "opening", Path: device, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=%d,group_id=%d,allow_other,default_permissions",
		fd, os.Geteuid(), os.Getegid())
	if err := unix.Mount("layer", at, "fuse.sublet", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return 0, fmt.Errorf("mounting FUSE: %w", err)
	}
	// The child comes from another thread. In the caller's namespace it would keep its own mount alive for ever.
	forked := make(chan struct{})
	go func() {
		defer close(forked)
		args := []string{"sublet", Argument, dir, fmt.Sprint(owner.UID, " ", owner.GID)}
		pid, err = syscall.ForkExec("/proc/self/exe", args, &syscall.ProcAttr{
			Dir: "/", Env: []string{"GOMAXPROCS=2"}, Files: []uintptr{0, 2, 2, uintptr(fd)},
			Sys: &syscall.SysProcAttr{Setsid: true},
		})
	}()
	<-forked
	return pid, err
}

// Main serves the mount that Mount has made, until it is gone.
func Main(args []string) (err error) {
	if len(args) != 2 {
		return errors.New("a layer's file system takes a directory and an owner")
	}
	f := &fileSystem{RawFileSystem: fuse.NewDefaultRawFileSystem(), dir: args[0]}
	if _, err := fmt.Sscan(args[1], &f.owner.Uid, &f.owner.Gid); err != nil {
		return err
	}
	if f.index, err = index.Open(f.dir); err != nil {
		return err
	}
	if f.files, err = os.Open(index.Files(f.dir)); err != nil {
		return err
	}
	server, err := fuse.NewServer(f, "/dev/fd/3", &fuse.MountOptions{
		MaxBackground: 64, EnableSymlinkCaching: true, ExplicitDataCacheControl: true, DisableXAttrs: true,
		// A listing is of names that are mostly never opened.
		DisableReadDirPlus: true,
		ExtraCapabilities:  fuse.CAP_NO_OPENDIR_SUPPORT,
	})
	if err == nil {
		server.Serve()
	}
	return err
}
