package home

import "golang.org/x/sys/unix"

// Disk returns the size of the file system that holds dir, and how much of it an ordinary user may still fill.
func Disk(dir string) (size, free uint64, err error) {
	var st unix.Statfs_t
	err = unix.Statfs(dir, &st)
	return st.Blocks * blockBytes(&st), st.Bavail * blockBytes(&st), err
}
