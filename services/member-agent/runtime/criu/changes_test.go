//go:build linux

package criu

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/checkpoint-restore/go-criu/v8/crit/images/pagemap"
)

// memory has one byte for each page that is present, which fills it.
type memory map[uint64]byte

const spacePages = 400

func (m memory) image() (pages []byte, extents []extent) {
	for page := range uint64(spacePages) {
		fill, present := m[page]
		if !present {
			continue
		}
		if _, follows := m[page-1]; !follows {
			extents = append(extents, extent{address: page * pageBytes, offset: uint64(len(pages))})
		}
		extents[len(extents)-1].bytes += pageBytes
		pages = append(pages, bytes.Repeat([]byte{fill}, int(pageBytes))...)
	}
	return pages, extents
}

// dumpStream is what CRIU sends for process 301. From 4.2 on, its requests are wide.
func dumpStream(pages []byte, extents []extent, wide bool) *bytes.Buffer {
	var stream []byte
	send := func(command uint32, address, size uint64) {
		order := binary.NativeEndian
		if stream = order.AppendUint32(stream, command); wide {
			stream = order.AppendUint64(append(stream, "junk"...), size/pageBytes)
		} else {
			stream = order.AppendUint32(stream, uint32(size/pageBytes))
		}
		stream = order.AppendUint64(order.AppendUint64(stream, address), 301<<8|ofProcess)
	}
	send(openImage, 0, 0)
	for _, e := range extents {
		send(addPages|pagePresent<<16, e.address, e.bytes)
		stream = append(stream, pages[e.offset:][:e.bytes]...)
	}
	send(closeSocket, 0, 0)
	return bytes.NewBuffer(stream)
}

func TestChangesAndThePreDumpMakeUpTheDump(t *testing.T) {
	for seed := range uint64(20) {
		random, before, dir := rand.New(rand.NewPCG(seed, 1)), memory{}, t.TempDir()
		for page := range uint64(spacePages) {
			if random.IntN(20) > 0 {
				before[page] = byte(random.Uint32())
			}
		}
		now := maps.Clone(before)
		const edits = 5
		for range edits {
			now[random.Uint64N(spacePages)]++
			delete(now, random.Uint64N(spacePages))
		}
		parent, copied := before.image()
		all, extents := now.image()
		var entries []*pagemap.PagemapEntry
		for _, e := range copied {
			entries = append(entries, pagemapEntry(e.address, e.bytes, pagePresent))
		}
		server := pageServer{dir: dir, stream: struct {
			io.Reader
			io.Writer
		}{dumpStream(all, extents, seed%2 == 0), io.Discard}}
		errs := errors.Join(os.WriteFile(filepath.Join(dir, parentPages(301)), parent, 0o600),
			writePagemap(dir+"/parent-pagemap-301.img", 301, entries), server.serve())
		_, entries, errMap := readPagemap(dir + "/pagemap-301.img")
		changed, err := os.ReadFile(dir + "/pages-1.img")
		if err = errors.Join(errs, errMap, err); err != nil || len(changed) > edits*blockBytes {
			t.Fatalf("seed %d: %d bytes were kept (%v)", seed, len(changed), err)
		}
		restored := memory{}
		for _, e := range entries {
			for page := e.GetVaddr() / pageBytes; page < (e.GetVaddr()+sizeOf(e))/pageBytes; page++ {
				if e.GetFlags() != pageInParent {
					restored[page], changed = changed[0], changed[pageBytes:]
				} else if fill, present := before[page]; present {
					restored[page] = fill
				}
			}
		}
		if !maps.Equal(restored, now) || len(changed) > 0 {
			t.Errorf("seed %d: it would be restored with other memory", seed)
		}
	}
}
