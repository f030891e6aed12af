package content

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const noAccessTime = 0

func changeTime(st *syscall.Stat_t) int64 { return st.Ctimespec.Nano() }

func stampsTell(string) bool { return true }

func startWriteback(*os.File, int64, int64) {}

func syncFileSystem(*os.File) error { return unix.Sync() }

func makeFIFO(dir *os.File, name string) error { return unix.Mkfifo(dir.Name()+"/"+name, 0o600) }
