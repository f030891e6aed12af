package content

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type failer interface {
	Helper()
	Fatal(...any)
}

func must(t failer, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// pair is a source directory and its copy.
type pair struct {
	t        failer
	from, to *Tree
}

func newPair(t failer, dir string) pair {
	must(t, os.Mkdir(dir+"/from", 0o755))
	return pair{t, NewTree(dir + "/from"), NewTree(dir + "/to")}
}

func (p pair) path(name string) string { return filepath.Join(p.from.dir, name) }

func (p pair) write(name string, data []byte) {
	must(p.t, os.MkdirAll(filepath.Dir(p.path(name)), 0o755), os.WriteFile(p.path(name), data, 0o644))
}

func writeAt(path string, data []byte, offset int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(data, offset)
	return errors.Join(err, f.Close())
}

func (p pair) scan(opts ScanOptions) *Scanned {
	p.t.Helper()
	scanned, err := p.from.Scan(context.Background(), opts)
	must(p.t, err)
	must(p.t, Check(scanned.Manifest))
	return scanned
}

// sync copies, checks the copy against the source by other means, and returns the bytes sent.
func (p pair) sync() uint64 {
	p.t.Helper()
	fetched, err := p.to.Materialize(context.Background(), p.scan(ScanOptions{}).Manifest, Reader(p.from.Read), Options{})
	must(p.t, err)
	if from, to := describe(p.t, p.from.dir), describe(p.t, p.to.dir); from != to {
		p.t.Fatal("the source is\n" + from + "and the copy\n" + to)
	}
	return fetched.Bytes
}

func describe(t failer, dir string) string {
	var out strings.Builder
	must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		must(t, err)
		link, _ := os.Readlink(path)
		fmt.Fprint(&out, strings.TrimPrefix(path, dir), " ", info.Mode(), " ", info.ModTime().UnixNano(), " ", link)
		if info.Mode().IsRegular() {
			data, err := os.ReadFile(path)
			must(t, err)
			fmt.Fprintf(&out, " %d names %.8s", stampOf(info).links, Sum(data))
		}
		out.WriteByte('\n')
		return nil
	}))
	return out.String()
}

// settle waits until the files' stamps can be trusted.
func (p pair) settle() {
	for deadline := time.Now().Add(10 * time.Second); p.scan(ScanOptions{}).ReadBytes > 0; time.Sleep(fineTick / 4) {
		if time.Now().After(deadline) {
			p.t.Fatal("unchanged files are read again and again")
		}
	}
}

func onDisk(t *testing.T) string {
	dir := t.TempDir()
	if !stampsTell(dir) {
		t.Skip("the temporary directory is on tmpfs, whose stamps are never trusted")
	}
	return dir
}

func TestAnyChangesAreFollowed(t *testing.T) {
	top := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(top, "")
		must(t, err)
		defer func() { must(t, os.RemoveAll(dir)) }()
		p := newPair(t, dir)
		name := func() string {
			return p.path(rapid.SampledFrom([]string{"a", "b", "c", "a/x", "b/x", "a/x/y", "-", "é \xff"}).Draw(t, "name"))
		}
		data := func() []byte {
			return noise(byte(rapid.IntRange(0, 2).Draw(t, "seed")),
				rapid.SampledFrom([]int{0, 10, 5000, 700_000}).Draw(t, "size"))
		}
		// An action that the directory's shape rules out simply fails.
		t.Repeat(map[string]func(*rapid.T){
			"write":   func(*rapid.T) { _ = os.WriteFile(name(), data(), 0o644) },
			"patch":   func(t *rapid.T) { _ = writeAt(name(), data(), rapid.Int64Range(0, 1<<20).Draw(t, "at")) },
			"resize":  func(t *rapid.T) { _ = os.Truncate(name(), rapid.Int64Range(0, 1<<20).Draw(t, "to")) },
			"mkdir":   func(*rapid.T) { _ = os.Mkdir(name(), 0o750) },
			"remove":  func(*rapid.T) { _ = os.RemoveAll(name()) },
			"rename":  func(*rapid.T) { _ = os.Rename(name(), name()) },
			"symlink": func(*rapid.T) { _ = os.Symlink("/nowhere/at/all", name()) },
			"chmod":   func(*rapid.T) { _ = os.Chmod(name(), 0o711|fs.ModeSticky) },
			"link": func(*rapid.T) {
				if old := name(); !isLink(old) {
					_ = os.Link(old, name())
				}
			},
			"sync": func(*rapid.T) { p.sync() },
			"sync while it changes": func(*rapid.T) {
				manifest := p.scan(ScanOptions{}).Manifest
				_ = os.WriteFile(name(), data(), 0o644)
				_, err := p.to.Materialize(context.Background(), manifest, Reader(p.from.Read), Options{Rough: true})
				must(t, err)
			},
			"meddle with the copy": func(*rapid.T) {
				p.to.Lend()
				_ = writeAt(strings.Replace(name(), "/from/", "/to/", 1), []byte("x"), 3)
			},
		})
		p.sync()
	})
}

func isLink(path string) bool { _, err := os.Readlink(path); return err == nil }

func TestOnlyWhatDiffersIsSent(t *testing.T) {
	p := newPair(t, t.TempDir())
	const size = 12 << 20
	data := noise(1, size)
	p.write("big", data)
	p.write("twin", data)
	if sent := p.sync(); sent != size {
		t.Errorf("two equal files took %d bytes", sent)
	}
	must(t, os.Remove(p.path("twin")))
	for _, step := range []struct {
		name   string
		change func()
		most   uint64
	}{
		{"nothing", func() {}, 0},
		{"a patch", func() { must(t, writeAt(p.path("big"), []byte("changed"), size/2)) }, 2 * MaxChunk},
		{"an append", func() { must(t, writeAt(p.path("big"), []byte("more"), size)) }, 2 * MaxChunk},
		{"a rename", func() { must(t, os.Rename(p.path("big"), p.path("renamed"))) }, 0},
		{"an insertion", func() { p.write("renamed", append([]byte("shifted"), data...)) }, 6 * MaxChunk},
	} {
		step.change()
		if sent := p.sync(); sent > step.most {
			t.Errorf("%s took %d bytes", step.name, sent)
		}
	}
}

func TestReaderFollowsTheManifestsCuts(t *testing.T) {
	p := newPair(t, t.TempDir())
	p.write("file", nil)
	must(t, writeAt(p.path("file"), []byte("data"), 1<<20))
	manifest := p.scan(ScanOptions{}).Manifest
	// As a file system without holes would hold it.
	p.write("file", append(make([]byte, 1<<20), "data"...))
	_, err := p.to.Materialize(t.Context(), manifest, ReaderOf(p.from.dir, manifest), Options{})
	must(t, err)
}

func TestHolesStayHoles(t *testing.T) {
	p := newPair(t, t.TempDir())
	p.write("sparse", noise(1, 2<<20))
	p.sync()
	p.write("sparse", nil)
	must(t, writeAt(p.path("sparse"), []byte("data"), 1<<20), os.Truncate(p.path("sparse"), 32<<20))
	sent := p.sync()
	info, err := os.Stat(p.to.dir + "/sparse")
	if must(t, err); sent > 128<<10 || DiskBytes(info) > 128<<10 {
		t.Errorf("%d bytes were sent and %d take up disk", sent, DiskBytes(info))
	}
}

func TestStampsDoNotHideChanges(t *testing.T) {
	p := newPair(t, onDisk(t))
	p.write("file", []byte("first"))
	before, err := os.Stat(p.path("file"))
	must(t, err)
	p.settle()
	p.sync()
	p.write("file", []byte("other"))
	must(t, os.Chtimes(p.path("file"), time.Time{}, before.ModTime()))
	p.sync()

	// A second write to a mapped page that is already dirty changes no stamp.
	f, err := os.OpenFile(p.path("file"), os.O_RDWR, 0)
	must(t, err)
	page, err := syscall.Mmap(int(f.Fd()), 0, 5, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	must(t, err, f.Close())
	page[0] = 'A'
	info, err := os.Stat(p.path("file"))
	must(t, err)
	for !stampOf(info).settled(time.Now()) {
		time.Sleep(fineTick / 4)
	}
	open := p.scan(ScanOptions{
		Writing: func() (Writers, bool) { return Writers{IDOf(info): pb.WriteMode_WRITE_MODE_RANDOM}, true },
	}).Open
	page[1] = 'B'
	must(t, syscall.Munmap(page))
	if p.sync(); len(open) != 1 {
		t.Errorf("open files: %v", open)
	}
}

func TestModesSurviveAStrictUmask(t *testing.T) {
	p := newPair(t, t.TempDir())
	p.write("dir/file", []byte("x"))
	must(t, os.Chmod(p.path("dir/file"), 0o775|fs.ModeSetgid), os.Chmod(p.path("dir"), 0o777))
	defer syscall.Umask(syscall.Umask(0o077))
	p.sync()
}

func TestNothingIsReadOrWrittenThroughALink(t *testing.T) {
	dir := t.TempDir()
	p := newPair(t, dir)
	must(t, os.Mkdir(dir+"/outside", 0o755), os.WriteFile(dir+"/outside/file", []byte("secret"), 0o600))
	untouched := describe(t, dir+"/outside")
	must(t, os.Symlink("../outside", p.path("door")), os.Symlink("../outside/file", p.path("window")))
	if sent := p.sync(); sent != 0 {
		t.Errorf("%d bytes were read through a link", sent)
	}
	// The copy still has the links when real files arrive under their names.
	must(t, os.Remove(p.path("door")), os.Remove(p.path("window")))
	p.write("door/file", []byte("secret"))
	p.write("window", []byte("mine"))
	if p.sync(); describe(t, dir+"/outside") != untouched {
		t.Error("something was written through a link")
	}
	// A guest swaps a directory for a link after the scan.
	must(t, os.RemoveAll(p.path("door")), os.Symlink("../outside", p.path("door")))
	if data := p.from.Read(Sum([]byte("secret"))); data != nil {
		t.Errorf("%q was read through a link", data)
	}
}

func TestBadCopiesAreRefusedAndThenMended(t *testing.T) {
	p := newPair(t, t.TempDir())
	p.write("file", noise(1, 3<<20))
	manifest := p.scan(ScanOptions{}).Manifest
	last := HashOf(Chunks(manifest)[len(Chunks(manifest))-1].GetHash())
	for want, spoil := range map[string]func([]byte) []byte{
		"arrived damaged": bytes.ToUpper,
		"does not have":   func([]byte) []byte { return nil },
	} {
		_, err := p.to.Materialize(t.Context(), manifest, Reader(func(hash Hash) []byte {
			if hash == last {
				return spoil(p.from.Read(hash))
			}
			return p.from.Read(hash)
		}), Options{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	full := errors.New("no room")
	if _, err := NewTree(t.TempDir()).Materialize(t.Context(), manifest, FirstOf(),
		Options{Room: func(uint64) error { return full }}); !errors.Is(err, full) {
		t.Errorf("a full disk gave %v", err)
	}
	p.sync()
}

func TestManifestsThatReachOutsideAreRefused(t *testing.T) {
	entry := func(name string, kind pb.EntryKind, target string) *pb.Entry {
		return &pb.Entry{Path: []byte(name), Kind: kind, Target: []byte(target)}
	}
	const file, link = pb.EntryKind_ENTRY_KIND_FILE, pb.EntryKind_ENTRY_KIND_SYMLINK
	for name, entries := range map[string][]*pb.Entry{
		"parent":            {entry("..", pb.EntryKind_ENTRY_KIND_DIRECTORY, "")},
		"dots":              {entry("../x", file, "")},
		"absolute":          {entry("/etc/x", file, "")},
		"empty":             {entry("", file, "")},
		"through a link":    {entry("l", link, "/etc"), entry("l/x", file, "")},
		"twice":             {entry("l", link, "/etc/x"), entry("l", file, "")},
		"hard link outside": {entry("h", pb.EntryKind_ENTRY_KIND_HARD_LINK, "../x")},
		"chunk past end": {
			{Path: []byte("f"), Kind: file, Size: 1, Chunks: []*pb.Chunk{{Hash: make([]byte, 32), Size: 2}}},
		},
	} {
		manifest := Empty(0)
		manifest.Entries = append(manifest.Entries, entries...)
		encoded, err := Encode(manifest)
		must(t, err)
		if _, _, err := Fetch(t.Context(), Reader(encoded.Read), encoded.ID); err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}
