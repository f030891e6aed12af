//go:build linux

package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Writing lists the files that processes have open or mapped for writing, and whether it could see them all.
func Writing(pids []int) (files content.Writers, complete bool) {
	files, complete = content.Writers{}, true
	for _, pid := range pids {
		errFDs := addDescriptors(files, pid, 0)
		maps, errMaps := os.ReadFile(path(pid, "maps"))
		for line := range strings.Lines(string(maps)) {
			_, perms, _ := strings.Cut(line, " ")
			at := strings.IndexByte(line, '/')
			if at <= 0 || len(perms) <= 4 || perms[1] != 'w' || perms[3] != 's' {
				continue
			}
			// The name is the one that the process knows the file by.
			info, err := statBeneath(pid, path(pid, "root")+strings.TrimSuffix(line[at:], "\n"))
			if err == nil && info.Mode().IsRegular() {
				files[content.IDOf(info)] = pb.WriteMode_WRITE_MODE_RANDOM
			}
		}
		if errors.Is(errors.Join(errFDs, errMaps), fs.ErrPermission) && Living(pid) {
			complete = false
		}
	}
	return files, complete
}

// WritesFiles reports whether a process has a file open for writing, other than as its output.
func WritesFiles(pid int) bool {
	files := content.Writers{}
	_ = addDescriptors(files, pid, unix.Stderr+1) // One that has gone writes nothing.
	return len(files) > 0
}

func addDescriptors(files content.Writers, pid, from int) error {
	fds, err := numbersIn(path(pid, "fd"))
	for _, fd := range fds {
		// The link's own permission bits show how the file was opened.
		link := path(pid, "fd/"+strconv.Itoa(fd))
		if info, err := os.Lstat(link); fd < from || err != nil || info.Mode()&0o200 == 0 {
			continue
		}
		if info, err := statBeneath(pid, link); err == nil && info.Mode().IsRegular() {
			files[content.IDOf(info)] = max(files[content.IDOf(info)], writeMode(pid, fd, info.Size()))
		}
	}
	return err
}

// writeMode tells a database from a stream by the descriptor's position, which pwrite leaves at the start.
func writeMode(pid, fd int, size int64) pb.WriteMode {
	var position, flags int64
	text, _ := os.ReadFile(path(pid, "fdinfo/"+strconv.Itoa(fd))) // It has just been closed.
	_, err := fmt.Sscanf(string(text), "pos: %d\nflags: %o", &position, &flags)
	switch {
	case flags&unix.O_APPEND != 0:
		return pb.WriteMode_WRITE_MODE_APPEND
	// A writer that is running gets further between the look at the size and this one.
	case err == nil && position >= size && (position > 0 || flags&unix.O_ACCMODE == unix.O_WRONLY):
		return pb.WriteMode_WRITE_MODE_SEQUENTIAL
	}
	return pb.WriteMode_WRITE_MODE_RANDOM
}

// FileClock reads the clock that stamps files, which moves in ticks of some milliseconds.
func FileClock() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // Every kernel that Go runs on has it.
	return now.Nano()
}
