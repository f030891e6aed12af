package oci

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// imageOf reads each layer as words: dir/, file=text, link->target, hard=>target or device!.
func imageOf(layers ...string) v1.Image {
	image := empty.Image
	for _, layer := range layers {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for word := range strings.FieldsSeq(layer) {
			h, text := &tar.Header{Name: word, Typeflag: tar.TypeDir, Mode: 0o4700}, ""
			if name, to, ok := strings.Cut(word, "->"); ok {
				h.Name, h.Typeflag, h.Linkname = name, tar.TypeSymlink, to
			} else if name, to, ok := strings.Cut(word, "=>"); ok {
				h.Name, h.Typeflag, h.Linkname = name, tar.TypeLink, to
			} else if h.Name, text, ok = strings.Cut(word, "="); ok {
				h.Typeflag, h.Size = tar.TypeReg, int64(len(text))
			} else if h.Name, ok = strings.CutSuffix(word, "!"); ok {
				h.Typeflag = tar.TypeChar
			}
			must(0, w.WriteHeader(h))
			must(io.WriteString(w, text))
		}
		must(0, w.Close())
		image = must(mutate.AppendLayers(image, static.NewLayer(archive.Bytes(), types.OCIUncompressedLayer)))
	}
	return image
}

// flattened writes an image's files and links as imageOf reads them, or the error.
func flattened(t *testing.T, image *Image) string {
	scratch := t.TempDir()
	flat, err := image.Flatten(t.Context(), scratch, new(atomic.Uint64))
	if left := must(os.ReadDir(scratch)); len(left) > 0 {
		t.Errorf("%v was left on disk", left)
	}
	if err != nil {
		return err.Error()
	}
	defer flat.Close()
	var words []string
	manifest, _, err := content.Fetch(t.Context(), content.Reader(flat.Read), flat.ID())
	for _, e := range must(manifest, err).GetEntries() {
		if e.GetKind() == symlink {
			words = append(words, fmt.Sprintf("%s->%s", e.GetPath(), e.GetTarget()))
		} else if e.GetMode() != 0o755 {
			t.Errorf("%s has the mode %o", e.GetPath(), e.GetMode())
		}
		for _, chunk := range e.GetChunks() {
			words = append(words, fmt.Sprintf("%s=%s", e.GetPath(), flat.Read(content.HashOf(chunk.GetHash()))))
		}
	}
	return strings.Join(words, " ")
}

func TestLayersAreLaidOverEachOther(t *testing.T) {
	for want, layers := range map[string][]string{
		"a=2 d/b=1":                {"a=1 d/ d/b=1", "./a=2 d/"},
		"d/c=1":                    {"a=1 d/b=1 d/c=1 e/f=1", ".wh.a= d/.wh.b= .wh.e="},
		"d/new=2 d/sub/new=2":      {"d/old=1 d/sub/old=1", "d/new=2 d/sub/new=2 d/.wh..wh..opq="},
		"a=2 b=1":                  {"a=1 b=>a", "a=2"},
		"a/x=2 d=2":                {"a=1 d/x=1", "a/ a/x=2 d=2"},
		"lib->usr/lib usr/lib/x=2": {"usr/lib/ lib->usr/lib", "lib/x=2"},
		"a=1":                      {"a=1 dev/null=1", "dev/null!"},
	} {
		if got := flattened(t, &Image{image: imageOf(layers...)}); got != want {
			t.Errorf("%q: got %q, want %q", layers, got, want)
		}
	}
}

func TestHostileImageStaysInsideItself(t *testing.T) {
	for layer, want := range map[string]string{
		"../up=x":                           `"../up" leads out of the image`,
		"a/../../up=x":                      "leads out of the image",
		"/etc/motd=x":                       "etc/motd=x",
		"out->/etc out/motd=x":              "etc/motd=x out->/etc",
		"out->../../.. out/motd=x":          "motd=x out->../../..",
		"f->/etc/passwd f=x":                "f=x",
		"h=>../../etc/passwd":               "which is no file of the image",
		"h=>/etc/passwd":                    "which is no file of the image",
		"d/ h=>d":                           "which is no file of the image",
		"a->b b->a a/x=1":                   "behind a loop of links",
		"f=x f/g=x":                         "lies beneath a file",
		"d/f=x d/.wh...= d/.wh..=":          "d/f=x",
		strings.Repeat("d/", 300) + "f=x":   "too long a name",
		strings.Repeat("n", 256) + "ame=xx": "too long a name",
	} {
		got := flattened(t, &Image{image: imageOf(layer)})
		if !strings.HasSuffix(got, want) || strings.Contains(want, "=") && got != want {
			t.Errorf("%.40q: got %.300q, want %q", layer, got, want)
		}
	}
}

func TestHardLinksToALargeFileCannotMakeAVastManifest(t *testing.T) {
	files := newTree()
	large := must(files.add(&tar.Header{Name: "large", Typeflag: tar.TypeReg}))
	large.Chunks = slices.Repeat([]*pb.Chunk{{Hash: make([]byte, 32), Size: content.MaxChunk}}, 1000)
	must(files.manifest(1 << 20))
	for i := range 100 {
		must(files.add(&tar.Header{Name: fmt.Sprint(i), Typeflag: tar.TypeLink, Linkname: "large"}))
	}
	if _, err := files.manifest(1 << 20); !errors.Is(err, errTooManyNames) {
		t.Errorf("got %v", err)
	}
}

func TestArchivesAndLayouts(t *testing.T) {
	dir, image := t.TempDir(), imageOf("a=first b=1", ".wh.b=")
	must(0, tarball.WriteToFile(filepath.Join(dir, "saved.tar"), name.MustParseReference("x:1"), image))
	must(0, (&Image{image: image}).Save(filepath.Join(dir, "layout")))
	script := "cd " + dir + " && gzip -k saved.tar && tar -C layout -cf layout.tar . && echo text > text"
	must(exec.CommandContext(t.Context(), "sh", "-c", script).Output())
	saved := must(os.ReadFile(filepath.Join(dir, "saved.tar")))
	must(0, os.WriteFile(filepath.Join(dir, "damaged.tar"),
		bytes.ReplaceAll(saved, []byte("first"), []byte("worst")), 0o600))
	for file, want := range map[string]string{
		"saved.tar": "a=first", "saved.tar.gz": "a=first", "layout": "a=first", "layout.tar": "a=first",
		"text": "neither an OCI layout", ".": "neither an OCI layout", "damaged.tar": "does not match its digest",
	} {
		opened, err := Open(filepath.Join(dir, file), "amd64", t.TempDir())
		got := fmt.Sprint(err)
		if err == nil {
			got = flattened(t, opened)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", file, got, want)
		}
	}
}

func TestPullPinsTheDigestAndNeedsTheLogin(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	var closed atomic.Bool
	open := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); closed.Load() && user+password != "mea:b" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		open.ServeHTTP(w, r)
	}))
	defer server.Close()
	reference, image := strings.TrimPrefix(server.URL, "http://")+"/lab/tool:1", imageOf("a=1")
	must(0, remote.Write(must(name.ParseReference(reference)), image))
	closed.Store(true)

	pulled := must(Pull(t.Context(), reference, "amd64", "me:a:b"))
	if want := reference + "@" + must(image.Digest()).String(); pulled.Pinned != want || flattened(t, pulled) != "a=1" {
		t.Errorf("got %s, want %s", pulled.Pinned, want)
	}
	for _, login := range []string{"", "me:wrong"} {
		if _, err := Pull(t.Context(), reference, "amd64", login); !errors.Is(err, ErrDenied) {
			t.Errorf("with %q: %v", login, err)
		}
	}
	if _, err := Pull(t.Context(), reference+"0", "amd64", "me:a:b"); !strings.Contains(fmt.Sprint(err), "no such image") {
		t.Errorf("with another tag: %v", err)
	}
}
