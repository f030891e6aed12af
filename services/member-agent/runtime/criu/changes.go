//go:build linux

package criu

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sort"

	"github.com/checkpoint-restore/go-criu/v8/crit/images/pagemap"
)

const (
	// The flags of an entry of CRIU's pagemap.
	pageInParent, pagePresent = 1, 4
	// blockBytes are compared as one, which bounds the number of entries.
	blockBytes = 64 << 10
)

var pagemapMagic = [2]uint32{0x54564319, 0x56084025}

// pagemapEntry has the count in two fields, of which CRIU before 4.2 knows only the first.
func pagemapEntry(address, size uint64, flags uint32) *pagemap.PagemapEntry {
	count := size / pageBytes
	return &pagemap.PagemapEntry{Vaddr: &address, CompatNrPages: new(uint32(count)), NrPages: &count, Flags: &flags}
}

func sizeOf(e *pagemap.PagemapEntry) uint64 {
	return cmp.Or(e.GetNrPages(), uint64(e.GetCompatNrPages())) * pageBytes
}

func readPagemap(path string) (pagesID uint32, entries []*pagemap.PagemapEntry, err error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, nil, err
	}
	defer f.Close()
	r, head := bufio.NewReader(f), &pagemap.PagemapHead{}
	var magic [2]uint32
	err = cmp.Or(binary.Read(r, binary.LittleEndian, &magic), readEntry(r, head))
	if err != nil || magic != pagemapMagic {
		return 0, nil, fmt.Errorf("CRIU has left a damaged %s", filepath.Base(path))
	}
	for {
		if _, end := r.Peek(1); end != nil {
			return head.GetPagesId(), entries, nil
		}
		entry := &pagemap.PagemapEntry{}
		if err := readEntry(r, entry); err != nil {
			return 0, nil, err
		}
		entries = append(entries, entry)
	}
}

// changes writes the image of one process's memory, or of one piece of shared memory. For a block that the pre-dump
// has alike, its pagemap refers to that.
type changes struct {
	pagemap string
	id      uint32
	entries []*pagemap.PagemapEntry
	// parent has the pages of the extents in before. It is nil if there are none.
	pages, parent *os.File
	before        []extent
	now, then     []byte
}

func newChanges(dir, pagemapName string, id uint32) (*changes, error) {
	c := &changes{
		pagemap: filepath.Join(dir, pagemapName), id: id, now: make([]byte, blockBytes), then: make([]byte, blockBytes),
	}
	parentID, entries, err := readPagemap(filepath.Join(dir, parentPrefix+pagemapName))
	if err == nil {
		c.parent, err = os.Open(filepath.Join(dir, parentPages(int32(parentID))))
	} else if errors.Is(err, os.ErrNotExist) {
		err = nil // It has been started since, or is shared.
	}
	if err != nil {
		return nil, err
	}
	var offset uint64
	for _, e := range entries {
		c.before = append(c.before, extent{e.GetVaddr(), sizeOf(e), offset})
		offset += sizeOf(e)
	}
	c.pages, err = createImage(filepath.Join(dir, fmt.Sprintf("pages-%d.img", id)))
	return c, err
}

// add reads so many bytes of memory, which lie at an address.
func (c *changes) add(address, length uint64, presentFlags uint32, memory io.Reader) error {
	first := len(c.entries)
	for at, end := address, address+length; at < end; {
		size, from, copied := nextBlock(c.before, at, end)
		now, then := c.now[:size], c.then[:size]
		_, err := io.ReadFull(memory, now)
		if err == nil && copied {
			_, err = c.parent.ReadAt(then, int64(from))
		}
		flags := uint32(pageInParent)
		if err == nil && (!copied || !bytes.Equal(now, then)) {
			flags = presentFlags
			_, err = c.pages.Write(now)
		}
		if err != nil {
			return err
		}
		if last := len(c.entries) - 1; last >= first && c.entries[last].GetFlags() == flags {
			c.entries[last] = pagemapEntry(c.entries[last].GetVaddr(), sizeOf(c.entries[last])+size, flags)
		} else {
			c.entries = append(c.entries, pagemapEntry(at, size, flags))
		}
		at += size
	}
	return nil
}

func (c *changes) finish() error {
	defer c.parent.Close()
	return cmp.Or(c.pages.Close(), writePagemap(c.pagemap, c.id, c.entries))
}

// nextBlock returns the size of the block at an address, which is wholly in the pre-dump or not at all, and where.
func nextBlock(before []extent, at, end uint64) (size, offset uint64, copied bool) {
	size = min(blockBytes, end-at)
	i := sort.Search(len(before), func(i int) bool { return before[i].address+before[i].bytes > at })
	if i == len(before) {
		return size, 0, false
	}
	e := before[i]
	if at < e.address {
		return min(size, e.address-at), 0, false
	}
	return min(size, e.address+e.bytes-at), e.offset + at - e.address, true
}
