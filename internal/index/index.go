// Package index makes layers of files on the submitter's machine, and remembers what it has read.
//
// Listing a source that has not changed costs one stat for each name, and reads neither its files nor its manifest.
// Unlike a working directory's, a layer's manifest is only ever read: so it has plain modes, no hard links, and no
// times but those of files.
package index

import (
	"context"
	"encoding/binary"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/units"
)

// Source says what goes into a layer.
type Source struct {
	// Parts are laid over each other in order. Files and Links go over them, by name.
	Parts        []Part
	Files, Links map[string]string
	// Without lists absolute paths, free of links, that are left out with all beneath them.
	Without []string
	// Programs has the listing say which C library its programs need.
	Programs bool
	// Limit refuses more bytes than this before any is read. Zero is no limit.
	Limit uint64
}

// Part is a directory or file of this machine.
type Part struct {
	// At is its name in the layer, or "" for a directory that is the layer's top.
	From, At string
	// Skip leaves a name out, with all beneath it. It is called concurrently, and for a directory before its names.
	Skip func(name string, isDir bool) bool
	// Follow says which files outside the part take the place of links to them. The system's never do. It may be nil.
	Follow func(target string) bool
}

// AnyFile has a part follow every link to a file.
func AnyFile(string) bool { return true }

// Summary is what is known of a layer without its manifest.
type Summary struct {
	Manifest     string
	Bytes, Files uint64
	// Libc is the least version of the GNU C library that its programs run on, if they need one.
	Libc string
}

// Listing is a source as it was found. Its methods may be called concurrently.
type Listing struct {
	Summary
	// Outward lists links that lead out of it, and Unreadable what was left out for lack of permission.
	Outward, Unreadable []string

	root *node
	file string
	// load fills in what is beneath it.
	load    func() error
	files   []file
	stored  record
	encoded *content.Encoded
	locate  func() map[content.Hash]place
	changed atomic.Pointer[ChangedError]
}

// ChangedError means that a file changed while it was being read or sent. Another scan may succeed.
type ChangedError struct{ Path string }

func (e *ChangedError) Error() string { return e.Path + " changed while it was being read" }

// Meter counts bytes, for a display of progress.
type Meter struct{ Done, Total atomic.Uint64 }

// madeAt is the time of what has none of its own. Any earlier than 1980 would not go into a zip file.
var madeAt = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC).UnixNano()

// Scan lists a source, with the help of the index that it keeps in dir. It reads the files that have changed since.
func Scan(ctx context.Context, dir string, source Source, meter *Meter) (*Listing, error) {
	began := time.Now()
	root, err := source.walk(ctx)
	if err != nil {
		return nil, err
	}
	key := fmt.Appendf(nil, "%s\x00%s\x00%t", source.Parts[0].From, source.Parts[0].At, source.Programs)
	l := &Listing{root: root, file: filepath.Join(dir, content.Sum(key).String()[:32])}
	l.locate = sync.OnceValue(l.places)
	fingerprint := l.survey(root, "").String()
	if source.Limit > 0 && l.Bytes > source.Limit {
		return nil, fmt.Errorf("it holds %s, and the limit is %s", units.Size(l.Bytes), units.Size(source.Limit))
	}
	known := readHead(l.file)
	if known.Fingerprint == fingerprint {
		l.Summary = known.Summary
		l.load = sync.OnceValue(func() error {
			// It is as quick to make the manifest again as to check the stored one.
			if _, err := l.build(context.WithoutCancel(ctx), began, meter); err != nil || l.encoded.ID == l.Manifest {
				return err
			}
			l.Forget()
			return &ChangedError{source.Parts[0].From}
		})
		return l, nil
	}
	settled, err := l.build(ctx, began, meter)
	if err != nil {
		return nil, err
	}
	l.Manifest, l.load = l.encoded.ID, func() error { return nil }
	if source.Programs {
		l.Libc = leastLibc(l.files)
	}
	if !settled {
		fingerprint = ""
	}
	return l, write(l.file, head{l.Summary, fingerprint}, l.stored)
}

// survey adds up a directory, and returns a hash of all that a change in it would alter.
func (l *Listing) survey(dir *node, prefix string) content.Hash {
	text := make([]byte, 0, 64*len(dir.children))
	for _, n := range dir.children {
		if n.leftOut {
			l.Unreadable = append(l.Unreadable, prefix+n.name)
			continue
		}
		text = append(append(text, n.name...), 0, byte(n.kind))
		switch n.kind {
		case directory:
			hash := l.survey(n, prefix+n.name+"/")
			text = append(text, hash[:]...)
		case regular:
			l.Files, l.Bytes = l.Files+1, l.Bytes+uint64(n.stamp.Size)
			text = binary.AppendUvarint(text, n.stamp.Inode)
			for _, number := range [...]int64{n.stamp.Size, n.stamp.Modified, n.stamp.Changed} {
				text = binary.AppendVarint(text, number)
			}
		}
		if text = append(binary.AppendUvarint(text, uint64(len(n.text))), n.text...); n.outward {
			l.Outward = append(l.Outward, prefix+n.name)
		}
	}
	return content.Sum(text)
}
