package index

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// file is a regular file of a listing. One that was made up has no path.
type file struct {
	*node
	path  string
	entry *pb.Entry
}

// build makes the manifest, and reports whether any later write must change the stamps that it went by.
func (l *Listing) build(ctx context.Context, began time.Time, meter *Meter) (settled bool, err error) {
	manifest := content.Empty(madeAt)
	l.enter(manifest, l.root, "", l.root.from)
	before := readRecord(l.file).chunks()
	var stale []file
	for _, f := range l.files {
		if chunks, ok := before[version{string(f.entry.GetPath()), f.stamp}]; ok && f.path != "" {
			f.entry.Chunks = chunks
		} else if f.stamp.Size > 0 {
			stale = append(stale, f)
			meter.Total.Add(uint64(f.stamp.Size))
		}
	}
	if err := readAll(ctx, stale, meter); err != nil {
		return false, err
	}
	l.stored, settled = record{manifest: manifest, stamps: make([]stamp, len(l.files))}, true
	for i, f := range l.files {
		if f.stamp.settled(began) {
			l.stored.stamps[i] = f.stamp
		} else {
			settled = false
		}
	}
	l.encoded, err = content.Encode(manifest)
	return settled, err
}

// settled allows for the kernel's clock, which ticks up to every 10 ms, and for file systems that keep only seconds.
func (s stamp) settled(now time.Time) bool {
	tick := 20 * time.Millisecond
	if s.Changed%int64(time.Second) == 0 {
		tick += 2 * time.Second
	}
	return now.Sub(time.Unix(0, s.Changed)) > tick
}

func (l *Listing) enter(manifest *pb.Manifest, dir *node, prefix, from string) {
	for _, n := range dir.children {
		if n.leftOut {
			continue
		}
		e, path := &pb.Entry{Path: []byte(prefix + n.name), Kind: n.kind, Mode: 0o755, ModifiedNs: madeAt}, n.from
		if path == "" && (n.kind == directory || n.stamp.Changed != 0) {
			path = from + "/" + n.name
		}
		switch manifest.Entries = append(manifest.Entries, e); n.kind {
		case directory:
			l.enter(manifest, n, prefix+n.name+"/", path)
		case symlink:
			e.Mode, e.Target = 0, []byte(n.text)
		default:
			if e.Size, e.ModifiedNs = n.stamp.Size, n.stamp.Modified; !n.executable {
				e.Mode = 0o644
			}
			l.files = append(l.files, file{n, path, e})
		}
	}
}

func readAll(ctx context.Context, files []file, meter *Meter) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range max(4, runtime.GOMAXPROCS(0)) {
		group.Go(func() error {
			for i := next.Add(1) - 1; i < int64(len(files)); i = next.Add(1) - 1 {
				if err := files[i].split(ctx, meter); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (f file) split(ctx context.Context, meter *Meter) error {
	return f.with(func(r io.ReaderAt) error {
		return content.Split(io.NewSectionReader(r, 0, f.stamp.Size), 0, f.stamp.Size, func(c *pb.Chunk, _ []byte) error {
			f.entry.Chunks = append(f.entry.Chunks, c)
			meter.Done.Add(uint64(c.GetSize()))
			return ctx.Err()
		})
	})
}

// with lets read use the file, and fails with a ChangedError unless that is afterwards still as it was listed.
func (f file) with(read func(io.ReaderAt) error) error {
	if f.path == "" {
		return read(strings.NewReader(f.text))
	}
	// Without the second flag, a name that has become a FIFO would block.
	fd, err := unix.Open(f.path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return &ChangedError{f.path}
	} else if err != nil {
		return &fs.PathError{Op: "reading", Path: f.path, Err: err}
	}
	opened := os.NewFile(uintptr(fd), f.path)
	defer opened.Close()
	err = read(opened)
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || stampOf(&st) != f.stamp {
		return &ChangedError{f.path}
	}
	return err
}
