//go:build linux

package criu

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/checkpoint-restore/go-criu/v8/crit/images/pagemap"
	"github.com/prometheus/procfs"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// A pre-dump is a copy of a guest's private memory, read while it runs. It need not be consistent, since the last dump
// is compared with it page by page. CRIU's own pre-dumps need a kernel that tracks changed pages, and not all do.

const (
	// parentPrefix starts the names of a pre-dump's files. A restore is shown them as CRIU's parent images.
	parentPrefix = "parent-"
	// Bits of an entry of /proc/PID/pagemap.
	inRAM, ofAFile = 1 << 63, 1 << 61
	// pagesAtOnce is how many are looked up, and at most read, in one call.
	pagesAtOnce = 1024
	// A mapping that is this many times larger than all the guest's memory is a reservation, and slow to look through.
	sparseBeyond = 1024
)

var pageBytes = uint64(os.Getpagesize())

// extent is a range of a process's addresses, and its offset in a file of pages.
type extent struct{ address, bytes, offset uint64 }

func parentPages(pid int32) string { return fmt.Sprintf("%spages-%d.img", parentPrefix, pid) }

// PreDump replaces the dump with at most so many bytes of a running guest's memory, and the list of its libraries.
// Nothing can be restored from that alone.
func (d *Dir) PreDump(ctx context.Context, run *pb.Run, pids []int, most uint64) error {
	pids = guestsOf(run, pids)
	if err := cmp.Or(Obstacle(run, pids), d.Make()); err != nil {
		return err
	}
	return d.locked(func() error {
		err, copied, l := d.clear(), map[int32]bool{}, run.GetLaunch()
		c := copier{ctx: ctx, tag: proc.Tag(run.GetTag()), left: most, widest: sparseBeyond * most}
		for _, pid := range pids {
			if inner := proc.InnerID(pid); err == nil && !copied[inner] {
				copied[inner], err = true, c.copyProcess(d.Files(), pid, inner)
			}
		}
		if err == nil {
			mapped := mappedFiles(pids, l.GetView())
			err = d.describeAs(&pb.Image{Format: format, Work: l.GetPortable().GetDigest(), Mapped: mapped})
		}
		if err == nil {
			// A scan would not trust files this new to stay as they are, and would read them again in the gap.
			written := make(chan struct{})
			close(written)
			err = d.Tree.Follow(ctx, parentPrefix+Memory, written, func(*pb.Manifest) {})
		}
		if err != nil {
			return errors.Join(err, d.clear())
		}
		d.preDumped.Store(true)
		return nil
	})
}

// copier reads one guest's processes.
type copier struct {
	ctx          context.Context
	tag          proc.Tag
	left, widest uint64

	// These belong to the process that is being read.
	memory, table, pages *os.File
	extents              []extent
	written              uint64
}

// copyProcess passes over whatever cannot be read, which has ended or been unmapped meanwhile.
func (c *copier) copyProcess(dir string, pid int, inner int32) error {
	var errMemory, errTable, err error
	c.memory, errMemory = os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	defer c.memory.Close()
	c.table, errTable = os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	defer c.table.Close()
	// The files stay with the process that they were opened on, so this shows that the id has not gone to another.
	if cmp.Or(errMemory, errTable) != nil || proc.TagOf(pid) != c.tag {
		return nil
	}
	if c.pages, err = createImage(filepath.Join(dir, parentPages(inner))); err != nil {
		return err
	}
	c.extents, c.written = nil, 0
	buffer := make([]byte, pagesAtOnce*pageBytes)
	for _, m := range mappings(pid) {
		if err == nil && m.Perms.Private && m.Perms.Write && uint64(m.EndAddr-m.StartAddr) <= c.widest {
			err = c.copyMapping(m, buffer)
		}
	}
	if err = errors.Join(err, c.pages.Close()); err != nil {
		return err
	}
	var entries []*pagemap.PagemapEntry
	for _, e := range c.extents {
		entries = append(entries, pagemapEntry(e.address, e.bytes, pagePresent))
	}
	name := fmt.Sprintf("%spagemap-%d.img", parentPrefix, inner)
	return writePagemap(filepath.Join(dir, name), uint32(inner), entries)
}

// copyMapping takes the pages that are in memory and are the process's own. Reading any other would bring it in.
func (c *copier) copyMapping(m *procfs.ProcMap, buffer []byte) error {
	const entryBytes = 8
	table := make([]byte, pagesAtOnce*entryBytes)
	own := func(i uint64) bool { return binary.NativeEndian.Uint64(table[i*entryBytes:])&(inRAM|ofAFile) == inRAM }
	for at, end := uint64(m.StartAddr), uint64(m.EndAddr); at < end && c.left > 0; at += pagesAtOnce * pageBytes {
		n, _ := c.table.ReadAt(table[:min(pagesAtOnce, (end-at)/pageBytes)*entryBytes], int64(at/pageBytes*entryBytes))
		for from, count := uint64(0), uint64(n/entryBytes); from < count; from++ {
			to := from
			for to < count && own(to) {
				to++
			}
			if err := c.copyPages(at+from*pageBytes, buffer[:min((to-from)*pageBytes, c.left)]); err != nil {
				return err
			}
			from = to
		}
		if err := c.ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) copyPages(address uint64, buffer []byte) error {
	n, _ := c.memory.ReadAt(buffer, int64(address))
	size, last := uint64(n)/pageBytes*pageBytes, len(c.extents)-1
	var end uint64
	if last >= 0 {
		end = c.extents[last].address + c.extents[last].bytes
	}
	switch {
	// Mappings that change while they are being listed can come twice.
	case size == 0 || address < end:
		return nil
	case last >= 0 && address == end:
		c.extents[last].bytes += size
	default:
		c.extents = append(c.extents, extent{address, size, c.written})
	}
	c.written, c.left = c.written+size, c.left-size
	_, err := c.pages.Write(buffer[:size])
	return err
}

// createImage makes a file that a restore can read under any uid.
func createImage(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		if err = f.Chmod(0o644); err != nil {
			return nil, errors.Join(err, f.Close())
		}
	}
	return f, err
}

func writePagemap(path string, pagesID uint32, entries []*pagemap.PagemapEntry) error {
	f, err := createImage(path)
	if err != nil {
		return err
	}
	w := bufio.NewWriter(f)
	head := &pagemap.PagemapHead{PagesId: &pagesID}
	err = cmp.Or(binary.Write(w, binary.LittleEndian, pagemapMagic), writeEntry(w, head))
	for _, entry := range entries {
		err = cmp.Or(err, writeEntry(w, entry))
	}
	return errors.Join(err, w.Flush(), f.Close())
}
