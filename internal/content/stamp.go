package content

import (
	"io/fs"
	"syscall"
	"time"
)

// FileID identifies a file, whatever its name.
type FileID struct{ Device, Inode uint64 }

// stamp is what must differ once a file's content does.
// A guest can set a modification time back, but not a change time.
type stamp struct {
	id                FileID
	size              int64
	modified, changed int64
	links             uint64
}

// IDOf identifies the file that info describes.
func IDOf(info fs.FileInfo) FileID { return stampOf(info).id }

// ChangedAt is when a file's content or attributes last changed, in Unix nanoseconds.
func ChangedAt(info fs.FileInfo) int64 { return stampOf(info).changed }

// DiskBytes is the space that a file takes, in which holes are free.
func DiskBytes(info fs.FileInfo) int64 {
	st, _ := info.Sys().(*syscall.Stat_t)
	return st.Blocks * 512
}

func stampOf(info fs.FileInfo) stamp {
	st, _ := info.Sys().(*syscall.Stat_t)
	return stamp{FileID{wide(st.Dev), st.Ino}, info.Size(), info.ModTime().UnixNano(), changeTime(st), wide(st.Nlink)}
}

// wide evens out fields whose types differ between platforms.
func wide[N int32 | uint16 | uint32 | uint64](n N) uint64 { return uint64(n) }

// The kernel stamps files from a clock that ticks up to every 10 ms; some file systems keep only seconds, or two.
const (
	fineTick   = 20 * time.Millisecond
	coarseTick = 2*time.Second + fineTick
)

// settled reports whether any write from now on must change the stamp.
func (s stamp) settled(now time.Time) bool {
	tick := fineTick
	if s.changed%int64(time.Second) == 0 {
		tick = coarseTick
	}
	return now.Sub(time.Unix(0, s.changed)) > tick
}

var specialBits = map[fs.FileMode]uint32{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000}

func unixMode(mode fs.FileMode) uint32 {
	bits := uint32(mode.Perm())
	for flag, bit := range specialBits {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return bits
}

func fileMode(bits uint32) fs.FileMode {
	mode := fs.FileMode(bits).Perm()
	for flag, bit := range specialBits {
		if bits&bit != 0 {
			mode |= flag
		}
	}
	return mode
}
