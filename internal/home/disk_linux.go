package home

import "golang.org/x/sys/unix"

// blockBytes is not Bsize, which is only the best size to write at once, and can be far larger on FUSE and virtiofs.
func blockBytes(st *unix.Statfs_t) uint64 { return uint64(st.Frsize) }
