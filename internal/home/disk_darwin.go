package home

import "golang.org/x/sys/unix"

func blockBytes(st *unix.Statfs_t) uint64 { return uint64(st.Bsize) }

// OnNetwork is false, as it matters only to members, and those run Linux.
func OnNetwork(string) bool { return false }
