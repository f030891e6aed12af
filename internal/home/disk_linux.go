package home

import (
	"path/filepath"

	"golang.org/x/sys/unix"
)

// blockBytes is not Bsize, which is only the best size to write at once, and can be far larger on FUSE and virtiofs.
func blockBytes(st *unix.Statfs_t) uint64 { return uint64(st.Frsize) }

// The kernel's headers lack the file systems that are built apart from it.
const lustreMagic, gpfsMagic, beegfsMagic = 0x0bd00bd0, 0x47504653, 0x19830326

// OnNetwork reports whether a path is, or would be made, on a file system that other machines mount too.
func OnNetwork(path string) bool {
	var st unix.Statfs_t
	if unix.Statfs(path, &st) != nil {
		return filepath.Dir(path) != path && OnNetwork(filepath.Dir(path))
	}
	switch uint32(st.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC,
		unix.AFS_SUPER_MAGIC, unix.AFS_FS_MAGIC, lustreMagic, gpfsMagic, beegfsMagic:
		return true
	}
	return false
}
