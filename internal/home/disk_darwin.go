package home

import "golang.org/x/sys/unix"

func blockBytes(st *unix.Statfs_t) uint64 { return uint64(st.Bsize) }
