//go:build linux

package criu

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sort"

	"github.com/checkpoint-restore/go-criu/v8/crit/images/pagemap"
)

const (
	// changedPrefix starts the name of a file of pages that has only those which differ from the pre-dump's.
	changedPrefix = "changed-"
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

// keepChanges takes out of a process's dump the pages that its pre-dump has alike, and has its pagemap refer to those.
func keepChanges(dir string, pid int32, before []extent) error {
	mapPath := filepath.Join(dir, fmt.Sprintf("pagemap-%d.img", pid))
	id, entries, err := readPagemap(mapPath)
	if len(before) == 0 || errors.Is(err, os.ErrNotExist) {
		return nil // It has ended since.
	} else if err != nil {
		return err
	}
	name := fmt.Sprintf("pages-%d.img", id)
	all, err := os.Open(filepath.Join(dir, name))
	if err != nil {
		return err
	}
	// Once it has no name, closing it frees its pages, and nothing need wait for that.
	defer func() { go func() { _ = all.Close() }() }()
	if !inPlainOrder(all, entries) {
		return nil
	}
	parent, err := os.Open(filepath.Join(dir, parentPages(pid)))
	if err != nil {
		return err
	}
	defer parent.Close()
	changed, err := createImage(filepath.Join(dir, changedPrefix+name))
	if err != nil {
		return err
	}
	entries, err = subtract(entries, all, parent, before, changed)
	if err = errors.Join(err, changed.Close()); err == nil {
		err = cmp.Or(os.Remove(mapPath), os.Remove(all.Name()))
	}
	if err != nil {
		return err
	}
	return writePagemap(mapPath, id, entries)
}

// inPlainOrder is false if CRIU has been set up to leave pages out or to compress them. Such a dump is sent as it is.
func inPlainOrder(pages *os.File, entries []*pagemap.PagemapEntry) bool {
	var total uint64
	for _, e := range entries {
		if total += sizeOf(e); e.GetFlags()&pagePresent == 0 || e.GetBlocks() != nil {
			return false
		}
	}
	info, err := pages.Stat()
	return err == nil && uint64(info.Size()) == total
}

func subtract(
	entries []*pagemap.PagemapEntry, all, parent *os.File, before []extent, changed *os.File,
) (kept []*pagemap.PagemapEntry, err error) {
	now, then, offset := make([]byte, blockBytes), make([]byte, blockBytes), uint64(0)
	for _, e := range entries {
		first := len(kept)
		for at, end := e.GetVaddr(), e.GetVaddr()+sizeOf(e); at < end; {
			size, from, copied := nextBlock(before, at, end)
			_, err = all.ReadAt(now[:size], int64(offset))
			if err == nil && copied {
				_, err = parent.ReadAt(then[:size], int64(from))
			}
			flags := uint32(pageInParent)
			if err == nil && (!copied || !bytes.Equal(now[:size], then[:size])) {
				flags = e.GetFlags()
				_, err = changed.Write(now[:size])
			}
			if err != nil {
				return nil, err
			}
			if last := len(kept) - 1; last >= first && kept[last].GetFlags() == flags {
				kept[last] = pagemapEntry(kept[last].GetVaddr(), sizeOf(kept[last])+size, flags)
			} else {
				kept = append(kept, pagemapEntry(at, size, flags))
			}
			at, offset = at+size, offset+size
		}
	}
	return kept, nil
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
