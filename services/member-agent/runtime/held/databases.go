//go:build linux

package held

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// SQLite remembers a database's device and inode. It refuses to write once the file has another, and its connections
// in one process find each other's locks by them. A copy cannot be given the same, so the process's memory is told.
//
// The two numbers begin a unixInodeInfo, and a unixFile has a pointer to that just before its descriptor. Both have to
// be found, since the numbers alone might be anybody's data.

const (
	sqliteHeader = "SQLite format 3\x00"
	// Memory is read a window at a time. The next begins early by the length of what is looked for.
	window, overlap = 4 << 20, 16
	wordBytes       = 8
)

var native = binary.NativeEndian

// Databases finds the SQLite databases of processes that stand still. Its errors read after "as".
func Databases(pids []int) (all []*pb.Database, err error) {
	for _, pid := range pids {
		found, err := databasesOf(pid)
		if err != nil {
			return nil, fmt.Errorf("its memory could not be searched for SQLite's files: %w", err)
		}
		all = append(all, found...)
	}
	return all, nil
}

func databasesOf(pid int) (found []*pb.Database, err error) {
	process, _ := procfs.NewProc(pid)
	mapped, _ := process.ProcMaps() // It has ended.
	linked := slices.ContainsFunc(mapped, func(m *procfs.ProcMap) bool { return strings.Contains(m.Pathname, "sqlite") })
	// SQLite may have one file open several times, and only one of those need be found.
	open := map[string][]int{}
	for fd, target := range descriptors(pid) {
		if link := fmt.Sprintf("/proc/%d/fd/%d", pid, fd); strings.HasPrefix(target, "/") && mayBeDatabase(link, linked) {
			id := string(fileID(link))
			open[id] = append(open[id], fd)
		}
	}
	mapped = slices.DeleteFunc(mapped, func(m *procfs.ProcMap) bool { return !m.Perms.Write || !m.Perms.Private })
	heap := slices.DeleteFunc(slices.Clone(mapped), func(m *procfs.ProcMap) bool { return m.Pathname != "[heap]" })
	for _, id := range slices.Sorted(maps.Keys(open)) {
		// The heap is small beside a trainer's tensors, and has whatever its first thread has opened.
		database, err := locate(pid, heap, []byte(id), open[id])
		if database == nil && err == nil {
			database, err = locate(pid, mapped, []byte(id), open[id])
		}
		if err != nil {
			return nil, err
		} else if database != nil {
			found = append(found, database)
		}
	}
	return found, nil
}

// mayBeDatabase passes an empty file if the process has SQLite as a library, since a new database is one.
func mayBeDatabase(link string, linked bool) bool {
	info, err := os.Stat(link)
	if err != nil || !info.Mode().IsRegular() {
		return false
	} else if info.Size() == 0 {
		// A link's own mode says how its file is open.
		mode, err := os.Lstat(link)
		return linked && err == nil && mode.Mode()&0o600 == 0o600
	}
	// The kernel's own files all claim to be empty, or of one page.
	var disk unix.Statfs_t
	if unix.Statfs(link, &disk) != nil || disk.Type == unix.SYSFS_MAGIC || disk.Type == unix.PROC_SUPER_MAGIC {
		return false
	}
	f, err := os.Open(link)
	if err != nil {
		return false
	}
	defer f.Close()
	head, _ := io.ReadAll(io.LimitReader(f, int64(len(sqliteHeader)))) // Then it is none.
	return string(head) == sqliteHeader
}

// fileID is a unixFileId, or nil if there is no such file.
func fileID(path string) []byte {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return nil
	}
	return native.AppendUint64(native.AppendUint64(nil, stat.Dev), stat.Ino)
}

// locate returns nil if these mappings do not have SQLite's record of the file.
func locate(pid int, mapped []*procfs.ProcMap, id []byte, fds []int) (found *pb.Database, err error) {
	var candidates []uint64
	err = search(pid, mapped, func(base uint64, memory []byte) {
		for _, at := range alignedIndexes(memory, id) {
			candidates = append(candidates, base+uint64(at))
		}
	})
	if err != nil || len(candidates) == 0 {
		return nil, err
	}
	// Most of the others are what is left of a stat.
	isCandidate := map[uint64]bool{}
	for _, address := range candidates {
		isCandidate[address] = true
	}
	least, most := slices.Min(candidates), slices.Max(candidates)
	err = search(pid, mapped, func(_ uint64, memory []byte) {
		for ; len(memory) >= 2*wordBytes && found == nil; memory = memory[wordBytes:] {
			if pointer := native.Uint64(memory); pointer >= least && pointer <= most && isCandidate[pointer] {
				if fd := int32(native.Uint32(memory[wordBytes:])); slices.Contains(fds, int(fd)) {
					found = &pb.Database{Pid: proc.InnerID(pid), Fd: fd, Address: pointer}
				}
			}
		}
	})
	return found, err
}

func alignedIndexes(memory, wanted []byte) (indexes []int) {
	for from := 0; ; from++ {
		i := bytes.Index(memory[from:], wanted)
		if i < 0 {
			return indexes
		}
		if from += i; from%wordBytes == 0 {
			indexes = append(indexes, from)
		}
	}
}

// search passes over the windows that have never been touched, which may be terabytes.
func search(pid int, mapped []*procfs.ProcMap, look func(base uint64, memory []byte)) error {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return err
	}
	defer memory.Close()
	pages, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return err
	}
	defer pages.Close()
	buffer := make([]byte, window+overlap)
	for _, m := range mapped {
		for at := uint64(m.StartAddr); at < uint64(m.EndAddr); at += window {
			if size := min(uint64(m.EndAddr)-at, window+overlap); touched(pages, at, size) {
				n, _ := memory.ReadAt(buffer[:size], int64(at)) // A device's memory cannot be read, and has no such record.
				look(at, buffer[:n])
			}
		}
	}
	return nil
}

func touched(pages *os.File, at, size uint64) bool {
	const presentOrSwapped = 3 << 62
	page := uint64(os.Getpagesize())
	entries := make([]byte, size/page*wordBytes)
	if _, err := pages.ReadAt(entries, int64(at/page*wordBytes)); err != nil {
		return true
	}
	for entry := range slices.Chunk(entries, wordBytes) {
		if native.Uint64(entry)&presentOrSwapped != 0 {
			return true
		}
	}
	return false
}

// Reidentify tells restored processes, which have yet to run, what their databases' inodes now are.
func Reidentify(all []*pb.Database) error {
	for _, d := range all {
		memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", d.GetPid()), os.O_WRONLY, 0)
		if err == nil {
			_, err = memory.WriteAt(fileID(fmt.Sprintf("/proc/%d/fd/%d", d.GetPid(), d.GetFd())), int64(d.GetAddress()))
			err = cmp.Or(err, memory.Close())
		}
		if err != nil {
			return fmt.Errorf("SQLite could not be told where its database now is: %w", err)
		}
	}
	return nil
}
