package content

import (
	"errors"
	"os"
	"path"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Tree is a directory, and what is known of its chunks. Its methods may be called concurrently.
type Tree struct {
	dir string
	// busy admits one scan or sync at a time. A channel, so that waiting for it can be cancelled.
	busy     chan struct{}
	progress atomic.Uint64

	mu    sync.Mutex
	files map[string]*file
	index map[Hash]location // Built on first use.
	// exact is what the last Materialize left, for as long as nothing else can have written. It saves the next one a scan.
	exact *pb.Manifest
	// unsynced lists what Materialize has changed since the last Flush. It is nil while that is unknown.
	unsynced map[string]bool
}

// file is a regular file as it was last read or written.
type file struct {
	stamp  stamp
	chunks []*pb.Chunk
	// trusted means that an equal stamp proves equal content.
	trusted bool
}

type location struct {
	path  string
	chunk *pb.Chunk
}

// NewTree returns a Tree that knows nothing yet about dir.
func NewTree(dir string) *Tree { return &Tree{dir: dir, busy: make(chan struct{}, 1)} }

// Progress grows while the tree is being scanned or filled.
func (t *Tree) Progress() uint64 { return t.progress.Load() }

func (t *Tree) known() map[string]*file {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.files
}

func (t *Tree) learn(files map[string]*file, exact *pb.Manifest) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.files, t.index, t.exact = files, nil, exact
}

// Inherit takes over what is known of a directory that has been renamed to this one.
func (t *Tree) Inherit(from *Tree) { t.learn(from.known(), nil) }

// Lend must be called between a Materialize and letting anything else write to the directory.
// Materialize trusts its own stamps, which is sound only until someone else could write within the same tick.
func (t *Tree) Lend() {
	now, tell := time.Now(), stampsTell(t.dir)
	files := map[string]*file{}
	for name, f := range t.known() {
		files[name] = &file{f.stamp, f.chunks, f.trusted && tell && f.stamp.settled(now)}
	}
	t.learn(files, nil)
}

func (t *Tree) locate(hash Hash) (location, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.index == nil {
		t.index = map[Hash]location{}
		for name, f := range t.files {
			for _, chunk := range f.chunks {
				t.index[HashOf(chunk.GetHash())] = location{name, chunk}
			}
		}
	}
	at, ok := t.index[hash]
	return at, ok
}

// Has reports whether the last scan or sync saw a chunk.
func (t *Tree) Has(hash Hash) bool {
	_, ok := t.locate(hash)
	return ok
}

// Read returns a chunk that the last scan or sync saw, or nil if it is not there any more.
func (t *Tree) Read(hash Hash) []byte {
	at, ok := t.locate(hash)
	if !ok {
		return nil
	}
	return readChunk(t.dir, at)
}

// ReaderOf reads the chunks of a directory that matches a manifest.
// A scan would do only where the file system has its holes in the same places.
func ReaderOf(dir string, manifest *pb.Manifest) Reader {
	t := &Tree{dir: dir, files: map[string]*file{}}
	for _, e := range manifest.GetEntries() {
		t.files[pathOf(e)] = &file{chunks: e.GetChunks()}
	}
	return t.Read
}

func readChunk(dir string, at location) []byte {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil
	}
	defer root.Close()
	f, err := OpenToRead(root, at.path)
	if err != nil {
		return nil
	}
	defer f.Close()
	data := make([]byte, at.chunk.GetSize())
	if !holds(f, at.chunk, data) {
		return nil
	}
	return data
}

// OpenToRead does not block if the name has become a FIFO. Where it may, it leaves the access time as it is,
// which then tells whether a guest has read the file.
func OpenToRead(root *os.Root, name string) (*os.File, error) {
	f, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK|noAccessTime, 0)
	if errors.Is(err, syscall.EPERM) {
		return root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	}
	return f, err
}

// holds reports whether a file has a chunk at the chunk's offset, which it reads into buf.
func holds(f *os.File, chunk *pb.Chunk, buf []byte) bool {
	buf = buf[:chunk.GetSize()]
	n, _ := f.ReadAt(buf, chunk.GetOffset())
	return n == len(buf) && Sum(buf) == HashOf(chunk.GetHash())
}

// maxFsyncs is the number of files past which one sync of the whole file system is cheaper.
const maxFsyncs = 128

func (t *Tree) changed(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.unsynced != nil {
		t.unsynced[name], t.unsynced[path.Dir(name)] = true, true
	}
}

// Flush makes everything that Materialize has written durable.
func (t *Tree) Flush() error {
	t.mu.Lock()
	names := t.unsynced
	t.unsynced = map[string]bool{}
	t.mu.Unlock()
	err := t.flush(names)
	if err != nil {
		t.mu.Lock()
		t.unsynced = nil
		t.mu.Unlock()
	}
	return err
}

func (t *Tree) flush(names map[string]bool) error {
	root, err := os.OpenRoot(t.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	everything := names == nil || len(names) > maxFsyncs
	for name := range names {
		if everything {
			break
		}
		// The guest may be running by now, and have renamed the file.
		f, err := OpenToRead(root, name)
		if everything = err != nil; everything {
			break
		}
		if err := errors.Join(f.Sync(), f.Close()); err != nil {
			return err
		}
	}
	if !everything {
		return nil
	}
	f, err := root.Open(rootPath)
	if err != nil {
		return err
	}
	return errors.Join(syncFileSystem(f), f.Close())
}
