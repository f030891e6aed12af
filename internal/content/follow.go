package content

import (
	"context"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	followEvery = 20 * time.Millisecond
	// followBy is how much a file must have grown to be worth a look.
	followBy = 16 * MaxChunk
)

// follower is what Follow has read, and the earlier chunks of the same names.
type follower struct {
	tree          *Tree
	root          *os.Root
	before, files map[string]*file
}

// Follow reads the files that match a pattern while they are being written, so that little is left to read once written
// is closed. They must only ever grow, and afterwards nothing may write to them before Lend.
// found is given a manifest of what Read can supply so far.
func (t *Tree) Follow(ctx context.Context, pattern string, written <-chan struct{}, found func(*pb.Manifest)) error {
	if err := t.acquire(ctx); err != nil {
		return err
	}
	defer t.release()
	root, err := os.OpenRoot(t.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	f := follower{t, root, t.known(), map[string]*file{}}
	for last := false; !last; {
		select {
		case <-written:
			last = true
		case <-time.After(followEvery):
		}
		names, err := fs.Glob(root.FS(), pattern)
		if err != nil {
			return err
		}
		entries := listing{rootPath: directory(rootPath, 0)}
		for _, name := range names {
			if err := f.catchUp(ctx, name, last); err != nil {
				return about(name, err)
			}
			if read := f.files[name]; read != nil && len(read.chunks) > 0 {
				entries[name] = &pb.Entry{
					Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_FILE, Size: read.stamp.size, Chunks: read.chunks,
				}
			}
		}
		known := maps.Clone(f.files)
		// What is known of the other files stays, and a scan goes by their stamps as ever.
		for name, other := range f.before {
			if followed, _ := path.Match(pattern, name); !followed {
				known[name] = other
			}
		}
		t.learn(known, nil)
		found(entries.manifest())
	}
	return nil
}

func (f follower) catchUp(ctx context.Context, name string, last bool) error {
	opened, err := OpenToRead(f.root, name)
	if err != nil {
		return err
	}
	defer opened.Close()
	info, err := opened.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return err
	}
	var chunks, hints []*pb.Chunk
	var from int64
	if read := f.files[name]; read != nil && len(read.chunks) > 0 {
		chunks, from = read.chunks, end(read.chunks[len(read.chunks)-1])
	}
	if !last && info.Size()-from < followBy {
		return nil
	}
	if old := f.before[name]; old != nil {
		hints = slices.DeleteFunc(slices.Clone(old.chunks),
			func(c *pb.Chunk) bool { return c.GetOffset() < from || end(c) > info.Size() })
	}
	more, err := chunkFile(ctx, opened, from, info.Size(), hints, &f.tree.progress)
	if err != nil {
		return err
	}
	if !last {
		more = settledChunks(more, hints)
	}
	chunks = slices.Concat(chunks, more)
	// A hole may be room that was set aside, and has been filled since.
	f.files[name] = &file{stampOf(info), chunks, last && Size(chunks) == uint64(info.Size())}
	return nil
}

// settledChunks leaves out those that were cut as they were only because the file ended there for now.
func settledChunks(chunks, hints []*pb.Chunk) []*pb.Chunk {
	if len(hints) > 0 {
		if i := slices.Index(chunks, hints[len(hints)-1]); i >= 0 {
			return chunks[:i+1]
		}
	}
	return chunks[:max(len(chunks)-1, 0)]
}
