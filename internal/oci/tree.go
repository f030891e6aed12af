package oci

import (
	"archive/tar"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// A layer removes a name of those beneath it with a file of this prefix, and all of a directory's with opaque.
	whiteout, opaque = ".wh.", ".wh..wh..opq"

	// These are the kernel's limits, but for the depth.
	maxLinks, maxDepth, maxName, maxPath = 40, 256, 255, 4095

	directory = pb.EntryKind_ENTRY_KIND_DIRECTORY
	regular   = pb.EntryKind_ENTRY_KIND_FILE
	symlink   = pb.EntryKind_ENTRY_KIND_SYMLINK
)

var errTooManyNames = errors.New("its files are too many to list, with each hard link as a copy; " +
	"build it with fewer, or with symbolic links")

// node is a name in an image. Hard links share their entry, which has no path until the manifest is made.
type node struct {
	entry    *pb.Entry
	children map[string]*node
	// layer is the last that has named it, or something beneath it.
	layer int
}

// tree is the files that the layers so far have left.
type tree struct {
	root         *node
	layer, names int
	// text is the length of all names and targets so far, which nodes keep in memory.
	text int
}

func newDirectory() *node {
	return &node{entry: &pb.Entry{Kind: directory, Mode: 0o755}, children: map[string]*node{}}
}

func newTree() *tree { return &tree{root: newDirectory()} }

// clean returns a name from the image's top, or "." for the top itself.
func clean(name string) (string, error) {
	name = path.Clean("./" + name)
	if name == ".." || strings.HasPrefix(name, "../") {
		return "", errors.New("leads out of the image")
	}
	if len(name) > maxPath {
		return "", errors.New("is too long a name")
	}
	return name, nil
}

// enter finds a directory, and makes it if need be. It follows links as they will be followed in the guest, where the
// image is the root: a layer may write to lib/ where that has become a link to usr/lib.
func (t *tree) enter(name string) (*node, error) {
	way, links := []*node{t.root}, 0
	for steps := strings.Split(name, "/"); len(steps) > 0; {
		step, dir := steps[0], way[len(way)-1]
		switch steps = steps[1:]; {
		case step == "" || step == ".":
			continue
		case step == "..":
			way = way[:max(1, len(way)-1)]
			continue
		case len(step) > maxName || len(way) > maxDepth:
			return nil, errors.New("is too long a name")
		case dir.children[step] == nil:
			dir.children[step] = newDirectory()
			t.names++
		}
		switch next := dir.children[step]; next.entry.GetKind() {
		case directory:
			next.layer, way = t.layer, append(way, next)
		case symlink:
			if links++; links > maxLinks {
				return nil, errors.New("lies behind a loop of links")
			}
			target := string(next.entry.GetTarget())
			if steps = append(strings.Split(target, "/"), steps...); path.IsAbs(target) {
				way = way[:1]
			}
		default:
			return nil, errors.New("lies beneath a file")
		}
	}
	return way[len(way)-1], nil
}

// add applies one member of a layer. It returns the entry of a regular file, for its content to be filled in.
func (t *tree) add(header *tar.Header) (*pb.Entry, error) {
	name, err := clean(header.Name)
	if err != nil || name == "." || header.Typeflag == tar.TypeXGlobalHeader {
		return nil, err
	}
	dir, err := t.enter(path.Dir(name))
	base := path.Base(name)
	t.text += len(header.Name) + len(header.Linkname)
	switch t.names++; {
	case err != nil:
		return nil, err
	case t.names >= content.MaxEntries:
		return nil, fmt.Errorf("is past the limit of %d names", content.MaxEntries)
	case t.text > content.MaxManifestBytes:
		return nil, fmt.Errorf("is past the limit of %d MiB of names", content.MaxManifestBytes>>20)
	case len(base) > maxName || len(header.Linkname) > maxPath:
		return nil, errors.New("is too long a name")
	case base == opaque:
		t.dropOlder(dir, slices.Collect(maps.Keys(dir.children))...)
		return nil, nil
	case strings.HasPrefix(base, whiteout):
		t.dropOlder(dir, strings.TrimPrefix(base, whiteout))
		return nil, nil
	}
	// A guest is never root, so all must be readable as it is to root, and nothing may be setuid.
	n := &node{layer: t.layer, entry: &pb.Entry{Kind: regular, Mode: 0o644, ModifiedNs: header.ModTime.UnixNano()}}
	if header.Mode&0o111 != 0 || header.Typeflag == tar.TypeDir {
		n.entry.Mode = 0o755
	}
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse:
		n.entry.Size, dir.children[base] = header.Size, n
		return n.entry, nil
	case tar.TypeDir:
		if n.entry.Kind, n.children = directory, map[string]*node{}; dir.children[base].isDirectory() {
			n.children = dir.children[base].children
		}
	case tar.TypeSymlink:
		if n.entry.Kind, n.entry.Mode, n.entry.Target = symlink, 0, []byte(header.Linkname); header.Linkname == "" {
			return nil, errors.New("is a link to nothing")
		}
	case tar.TypeLink:
		if n.entry, err = t.linked(header.Linkname); err != nil {
			return nil, err
		}
	default:
		// A guest has devices of its own, and a FIFO would be shared by all who use the image.
		delete(dir.children, base)
		return nil, nil
	}
	dir.children[base] = n
	return nil, nil
}

func (n *node) isDirectory() bool { return n != nil && n.entry.GetKind() == directory }

func (t *tree) linked(target string) (*pb.Entry, error) {
	if name, err := clean(target); err == nil {
		if dir, err := t.enter(path.Dir(name)); err == nil {
			if n := dir.children[path.Base(name)]; n != nil && !n.isDirectory() {
				return n.entry, nil
			}
		}
	}
	return nil, fmt.Errorf("is a hard link to %.200q, which is no file of the image", target)
}

// dropOlder spares what the present layer has made, since a whiteout may come after that.
func (t *tree) dropOlder(dir *node, names ...string) {
	for _, name := range names {
		if n := dir.children[name]; n != nil && n.layer == t.layer {
			t.dropOlder(n, slices.Collect(maps.Keys(n.children))...)
		} else {
			delete(dir.children, name)
		}
	}
}

// manifest lists each hard link as a file of its own. They have the same chunks, which are stored once but listed for
// each name, so a small image can make a vast list. That is refused once it has grown past most bytes.
func (t *tree) manifest(most int) (*pb.Manifest, error) {
	m := content.Empty(0)
	var list func(dir *node, prefix string) error
	list = func(dir *node, prefix string) error {
		for _, name := range slices.Sorted(maps.Keys(dir.children)) {
			e := dir.children[name].entry
			listed := &pb.Entry{
				Path: []byte(prefix + name), Kind: e.GetKind(), Mode: e.GetMode(), ModifiedNs: e.GetModifiedNs(),
				Size: e.GetSize(), Chunks: e.GetChunks(), Target: e.GetTarget(),
			}
			if most -= proto.Size(listed); most < 0 {
				return errTooManyNames
			}
			m.Entries = append(m.Entries, listed)
			if err := list(dir.children[name], prefix+name+"/"); err != nil {
				return err
			}
		}
		return nil
	}
	return m, list(t.root, "")
}
