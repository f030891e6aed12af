//go:build linux

package lazyfs

import (
	"cmp"
	"os"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// forever lets the kernel keep all that it has been told, since a layer never changes.
const forever = 365 * 24 * time.Hour

// fileSystem keeps nothing between requests: an inode's number is its node's plus one. It has no Open, which makes
// the kernel open files by itself and keep their pages.
type fileSystem struct {
	fuse.RawFileSystem
	dir   string
	owner fuse.Owner
	index *index.Index
	files *os.File
}

func nodeOf(header *fuse.InHeader) uint32 { return uint32(header.NodeId - 1) }

// file is the node that holds a name's content.
func (f *fileSystem) file(node uint32) uint32 { return cmp.Or(f.index.Nodes[node].Original, node) }

func (f *fileSystem) attributes(node uint32) fuse.Attr {
	n := &f.index.Nodes[node]
	a := fuse.Attr{
		Ino: uint64(node) + 1, Size: uint64(n.Size), Blocks: uint64(n.Size+511) / 512, Mode: n.Mode, Nlink: 1,
		Owner: f.owner,
	}
	modified := time.Unix(0, n.ModifiedNs)
	a.SetTimes(&modified, &modified, &modified)
	return a
}

// Lookup gives a missing name the number zero, which unlike an error the kernel remembers.
func (f *fileSystem) Lookup(_ <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if node, found := f.index.Child(nodeOf(header), []byte(name)); found {
		out.Attr = f.attributes(f.file(node))
		out.NodeId = out.Ino
	}
	out.SetEntryTimeout(forever)
	out.SetAttrTimeout(forever)
	return fuse.OK
}

func (f *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr = f.attributes(nodeOf(&in.InHeader))
	out.SetTimeout(forever)
	return fuse.OK
}

func (f *fileSystem) Readlink(_ <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	return f.index.Target(nodeOf(header)), fuse.OK
}

func (*fileSystem) Open(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status { return fuse.ENOSYS }

func (*fileSystem) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (*fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	out.Bsize, out.Frsize, out.NameLen = 4096, 4096, unix.NAME_MAX
	return fuse.OK
}

func (f *fileSystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	dir := nodeOf(&in.InHeader)
	children := f.index.Children(dir)
	for at := in.Offset; at < uint64(len(children))+2; at++ {
		node, name := dir, "."
		if at == 1 {
			node, name = f.index.Nodes[dir].Parent, ".."
		} else if at > 1 {
			node, name = f.file(children[at-2]), string(f.index.Name(children[at-2]))
		}
		if !out.AddDirEntry(fuse.DirEntry{Mode: f.index.Nodes[node].Mode, Name: name, Ino: uint64(node) + 1, Off: at + 1}) {
			break
		}
	}
	return fuse.OK
}

func (f *fileSystem) Read(interrupted <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	node, from := nodeOf(&in.InHeader), int64(in.Offset)
	buf = buf[:max(0, min(int64(in.Size), f.index.Nodes[node].Size-from))]
	n := 0
	if first, end := f.index.Covering(node, from, from+int64(len(buf))); first < end {
		if !f.await(first, end, interrupted, int(in.Pid)) {
			return nil, fuse.EINTR
		}
		fd, err := index.OpenFile(f.files, f.index.Path(node), unix.O_RDONLY)
		if err != nil {
			return nil, fuse.EIO
		}
		n, err = unix.Pread(fd, buf, from)
		last := f.index.Chunks[end-1]
		if unix.Close(fd) != nil || err != nil || n < len(buf) && from+int64(n) < last.Offset+int64(last.Size) {
			return nil, fuse.EIO
		}
	}
	// The rest is a hole, which the plain file gets only once the layer is whole.
	clear(buf[n:])
	return fuse.ReadResultData(buf), fuse.OK
}
