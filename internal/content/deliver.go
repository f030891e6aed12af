package content

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// StagingPrefix starts the name of the directory in which Deliver gathers files.
const StagingPrefix = ".sublet-incoming-"

// Delivery says where files go on a user's own machine. Nothing else there is touched or removed.
type Delivery struct {
	// Dir is made if need be.
	Dir string
	// Aside makes the delivery careful. A name is then replaced only if it is still as Base has it,
	// and otherwise goes to this path inside Dir.
	Aside string
	Base  *pb.Manifest
	// Receipt stands in for Base where Dir is for deliveries alone. It names a file that lists what they have put there.
	Receipt string
}

// Delivered is what a delivery did.
type Delivered struct {
	// Written leaves out files that were already right, and those SetAside.
	Written, SetAside []string
	Bytes             uint64
}

// Deliver fetches all of a checked manifest's files first, and then renames each into place.
func (d Delivery) Deliver(ctx context.Context, files *pb.Manifest, source Source) (done Delivered, err error) {
	if err := os.MkdirAll(d.Dir, 0o777); err != nil {
		return done, err
	}
	root, err := os.OpenRoot(d.Dir)
	if err != nil {
		return done, err
	}
	defer root.Close()
	files, staging := tame(files), StagingPrefix+rand.Text()
	defer func() { err = errors.Join(err, RemoveAll(filepath.Join(d.Dir, staging))) }()
	if _, err := NewTree(filepath.Join(d.Dir, staging)).Materialize(ctx, files, source, Options{}); err != nil {
		return done, err
	}
	// The look at what is there comes last, so that an edit made during the transfer counts.
	want, base := list(files), list(d.Base)
	scanned, err := NewTree(d.Dir).Scan(ctx,
		ScanOptions{Skip: func(name string, _ fs.FileInfo) bool { return want[name] == nil }})
	if err != nil {
		return done, err
	}
	have := list(scanned.Manifest)
	receipt := ReadReceipt(d.Receipt, func(name string) string { return receiptLine(root, name) })
	if d.Receipt != "" {
		for name := range receipt {
			base[name] = have.content(name)
		}
		defer writeReceipt(d.Receipt, receipt)
	}
	for _, e := range files.GetEntries()[1:] {
		name, to := pathOf(e), pathOf(e)
		switch free := d.free(root, name, have, base); {
		case isDirectory(e) && (isDirectory(have[name]) || !free):
			continue
		case sameContent(e, have.content(name)):
			receipt[name] = receiptLine(root, name)
			continue
		case !free:
			to, done.SetAside = path.Join(d.Aside, name), append(done.SetAside, name)
		case !isDirectory(e):
			done.Written, done.Bytes = append(done.Written, name), done.Bytes+uint64(e.GetSize())
		}
		if err := place(root, e, path.Join(staging, name), to); err != nil {
			return done, err
		}
		if to == name {
			have[name], receipt[name] = e, receiptLine(root, name)
		}
	}
	return done, nil
}

// receiptLine describes a file so that any edit shows, since a delivered file has the time at which it was made
// elsewhere. It is "" for a name that is missing or a directory.
func receiptLine(root *os.Root, name string) string {
	info, err := root.Lstat(name)
	if err != nil || info.IsDir() {
		return ""
	}
	return fmt.Sprintf("%x,%x %s", info.Size(), info.ModTime().UnixNano(), name)
}

// ReadReceipt returns by name the lines that still hold. Each ends in a blank and a name, and lineNow makes it anew.
func ReadReceipt(file string, lineNow func(name string) string) map[string]string {
	lines := map[string]string{}
	data, _ := os.ReadFile(file) // Then nothing has been delivered.
	for line := range strings.SplitSeq(string(data), "\x00") {
		if _, name, ok := strings.Cut(line, " "); ok && lineNow(name) == line {
			lines[name] = line
		}
	}
	return lines
}

func writeReceipt(file string, lines map[string]string) {
	data := strings.Join(slices.Sorted(maps.Values(lines)), "\x00")
	_ = os.WriteFile(file, []byte(data), 0o600) // Without it, the next delivery only sets more aside.
}

func isDirectory(e *pb.Entry) bool { return e.GetKind() == pb.EntryKind_ENTRY_KIND_DIRECTORY }

// free reports whether a name may be written in place. What a member sends back never goes into the user's own .git,
// whose hooks would run it, nor into the top of Aside, where a link would lead later deliveries astray.
func (d Delivery) free(root *os.Root, name string, have, base listing) bool {
	if d.Aside == "" {
		return true
	}
	// A file system that ignores case may have it under another spelling.
	if _, err := root.Lstat(name); have[name] == nil && !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	top, _, _ := strings.Cut(d.Aside, "/")
	closed := slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool {
		return d.Receipt == "" && strings.EqualFold(part, ".git") || strings.EqualFold(part, top)
	})
	return !closed && isDirectory(have[path.Dir(name)]) && !isDirectory(have[name]) &&
		sameContent(have.content(name), base.content(name))
}

func place(root *os.Root, e *pb.Entry, from, to string) error {
	if !isDirectory(e) {
		return errors.Join(root.MkdirAll(path.Dir(to), 0o777), root.Rename(from, to))
	}
	if err := root.Remove(to); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return root.Mkdir(to, fileMode(e.GetMode()))
}

// tame takes off what should not arrive from someone else's machine, and keeps directories open to their owner.
func tame(m *pb.Manifest) *pb.Manifest {
	entries, tamed := list(m), listing{}
	for name := range entries {
		e := proto.CloneOf(entries.content(name))
		if e.Path, e.Mode = []byte(name), e.GetMode()&0o777; isDirectory(e) {
			e.Mode |= 0o700
		}
		if e.GetKind() != pb.EntryKind_ENTRY_KIND_FIFO {
			tamed[name] = e
		}
	}
	return tamed.manifest()
}
