package index

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/content"
)

type fixture struct {
	*testing.T
	dir, indexes string
}

func newFixture(t *testing.T, files map[string]string) fixture {
	f := fixture{t, t.TempDir(), t.TempDir()}
	for name, text := range files {
		f.write(name, text)
	}
	return f
}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// write makes a file or, of text that starts with an arrow, a link.
func (f fixture) write(name, text string) {
	path := filepath.Join(f.dir, name)
	f.must(os.MkdirAll(filepath.Dir(path), 0o700))
	if target, ok := strings.CutPrefix(text, "-> "); ok {
		f.must(os.Symlink(target, path))
		return
	}
	f.must(os.WriteFile(path, []byte(text), 0o600))
	info, err := os.Stat(path)
	f.must(err)
	for !(stamp{Changed: content.ChangedAt(info)}).settled(time.Now()) {
		time.Sleep(time.Millisecond)
	}
}

func (f fixture) scan(source Source) (l *Listing, read uint64) {
	f.Helper()
	var meter Meter
	l, err := Scan(f.Context(), f.indexes, source, &meter)
	f.must(err)
	return l, meter.Done.Load()
}

// contents fetches a listing as a member would, and returns it in the form that write takes.
func (f fixture) contents(l *Listing) map[string]string {
	f.Helper()
	_, err := l.Chunks()
	f.must(err)
	manifest, _, err := content.Fetch(f.Context(), content.Reader(l.Read), l.Manifest)
	f.must(err)
	files := map[string]string{}
	for _, e := range manifest.GetEntries() {
		if e.GetKind() == symlink {
			files[string(e.GetPath())] = "-> " + string(e.GetTarget())
		}
		for _, chunk := range e.GetChunks() {
			files[string(e.GetPath())] += string(l.Read(content.HashOf(chunk.GetHash())))
		}
	}
	return files
}

func (f fixture) want(got, want any) {
	f.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		f.Errorf("got %v, want %v", got, want)
	}
}

func TestOnlyWhatHasChangedIsReadAgain(t *testing.T) {
	files := map[string]string{"a/one": "1", "a/b/two": "22", "three": "333"}
	f := newFixture(t, files)
	source := Source{Parts: []Part{{From: f.dir}}}
	first, read := f.scan(source)
	f.want([]uint64{read, first.Files, first.Bytes}, []uint64{6, 3, 6})
	again, read := f.scan(source)
	f.want([]any{read, again.Summary, f.contents(again)}, []any{0, first.Summary, files})

	// Neither its size nor its time gives this edit away.
	info, err := os.Stat(filepath.Join(f.dir, "a/b/two"))
	f.must(err)
	files["a/b/two"] = "xx"
	f.write("a/b/two", "xx")
	f.must(os.Chtimes(filepath.Join(f.dir, "a/b/two"), time.Time{}, info.ModTime()))
	edited, read := f.scan(source)
	f.want([]any{read, f.contents(edited)}, []any{2, files})
}

func TestDamagedIndexOnlyCostsTime(t *testing.T) {
	files := map[string]string{"one": "1", "two": "22"}
	f := newFixture(t, files)
	source := Source{Parts: []Part{{From: f.dir}}}
	first, _ := f.scan(source)
	whole, err := os.ReadFile(first.file)
	f.must(err)
	flipped := slices.Clone(whole)
	flipped[len(flipped)-5] ^= 1
	for _, damaged := range [][]byte{nil, whole[:20], whole[:len(whole)-9], flipped} {
		f.must(os.WriteFile(first.file, damaged, 0o600))
		l, _ := f.scan(source)
		f.want([]any{l.Manifest, f.contents(l)}, []any{first.Manifest, files})
	}
}

func TestFileThatChangesAfterTheScanIsNamedAndNotSent(t *testing.T) {
	f := newFixture(t, map[string]string{"changed": "old", "touched": "same"})
	l, _ := f.scan(Source{Parts: []Part{{From: f.dir}}})
	f.write("touched", "same")
	f.want([]any{string(l.Read(content.Sum([]byte("same")))), l.Changed()}, []any{"same", nil})
	f.write("changed", "new")
	f.want(l.Read(content.Sum([]byte("old"))) == nil, true)
	if changed, ok := errors.AsType[*ChangedError](l.Changed()); !ok || filepath.Base(changed.Path) != "changed" {
		t.Errorf("got %v", l.Changed())
	}
}

func TestLinksPartsAndWhatIsLeftOut(t *testing.T) {
	f := newFixture(t, map[string]string{
		"blobs/x": "blob", "keys/id": "secret", "other/y": "other",
		"top/file": "text", "top/skipped/z": "z", "top/home/key": "secret",
		"top/inner": "-> file", "top/blob": "-> ../blobs/x", "top/dir": "-> ../other",
		"top/key": "-> ../keys/id", "top/system": "-> /etc/passwd",
	})
	f.write("top/sub/absolute", "-> "+filepath.Join(f.dir, "top/file"))
	l, _ := f.scan(Source{
		Parts: []Part{
			{From: f.dir + "/top", Follow: AnyFile, Skip: func(name string, _ bool) bool { return name == "skipped" }},
			{From: f.dir + "/other/y", At: "deep/down/y"},
		},
		Files: map[string]string{"made": "up"}, Links: map[string]string{"inner": "made"},
		Without: []string{f.dir + "/top/home", f.dir + "/keys"},
	})
	f.want(f.contents(l), map[string]string{
		"file": "text", "inner": "-> made", "made": "up", "sub/absolute": "-> ../file", "deep/down/y": "other",
		"blob": "blob", "dir": "-> ../other", "key": "-> ../keys/id", "system": "-> /etc/passwd",
	})
	f.want(l.Outward, []string{"dir", "key", "system"})
}

func TestProgramsSayWhichCLibraryTheyNeed(t *testing.T) {
	f := newFixture(t, map[string]string{"lib/text.so": "no program"})
	source := Source{Parts: []Part{{From: f.dir}}, Programs: true}
	l, _ := f.scan(source)
	f.want(l.Libc, "")
	source.Parts = append(source.Parts, Part{From: "/bin/sh", At: "bin/sh"})
	if l, _ = f.scan(source); !strings.HasPrefix(l.Libc, "2.") {
		t.Errorf("the system's shell needs %q", l.Libc)
	}
}
