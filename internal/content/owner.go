package content

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
)

// Owner is whose a file is. Manifests do not say, since uids differ between machines.
type Owner struct{ UID, GID uint32 }

// OwnerOf returns a file's owner.
func OwnerOf(info fs.FileInfo) Owner {
	st, _ := info.Sys().(*syscall.Stat_t)
	return Owner{st.Uid, st.Gid}
}

// Give hands a directory to a new owner, with whatever in it was its last owner's: a hard link may name someone else's
// file. The directory itself goes last, so a look at it tells whether there is anything to do.
func Give(dir string, to Owner) error {
	info, err := os.Lstat(dir)
	if err != nil || OwnerOf(info) == to {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := giveWithin(root, OwnerOf(info).UID, to, 0); err != nil {
		return err
	}
	return root.Lchown(rootPath, int(to.UID), int(to.GID))
}

func giveWithin(dir *os.Root, from uint32, to Owner, depth int) error {
	f, err := dir.Open(rootPath)
	if err != nil {
		return err
	}
	names, err := f.Readdirnames(0)
	if err = errors.Join(err, f.Close()); err != nil {
		return err
	}
	for _, name := range names {
		info, err := dir.Lstat(name)
		if err == nil && OwnerOf(info).UID == from {
			err = dir.Lchown(name, int(to.UID), int(to.GID))
		}
		if err == nil && info.IsDir() && depth < maxDepth {
			var sub *os.Root
			if sub, err = dir.OpenRoot(name); err == nil {
				err = errors.Join(giveWithin(sub, from, to, depth+1), sub.Close())
			}
		}
		if err != nil && !vanished(err) {
			return err
		}
	}
	return nil
}
