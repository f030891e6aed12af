package content

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const noAccessTime = unix.O_NOATIME

func changeTime(st *syscall.Stat_t) int64 { return st.Ctim.Nano() }

// stampsTell reports whether the file system stamps every write. tmpfs misses those made through a mapping.
func stampsTell(dir string) bool {
	var st unix.Statfs_t
	return unix.Statfs(dir, &st) == nil && st.Type != unix.TMPFS_MAGIC
}

// startWriteback keeps dirty pages from piling up, which would stall every other fsync on the disk at the end.
func startWriteback(f *os.File, offset, size int64) {
	_ = unix.SyncFileRange(int(f.Fd()), offset, size, unix.SYNC_FILE_RANGE_WRITE) // Only a hint.
}

func syncFileSystem(f *os.File) error { return unix.Syncfs(int(f.Fd())) }

func makeFIFO(dir *os.File, name string) error { return unix.Mkfifoat(int(dir.Fd()), name, 0o600) }
