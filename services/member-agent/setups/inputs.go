//go:build linux

package setups

import (
	"bytes"
	"encoding/binary"
	"errors"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A setup depends on the content of each shipped file that it opens, changes or mentions. It also depends on which
// names there are, since looking for a file that is missing leaves no trace. When in doubt, it depends on everything.

const (
	everything = "."
	// maxWatched leaves watches to a rootless agent's owner, whose budget they come out of.
	maxWatched = 2048
	uses       = unix.IN_OPEN | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_MOVE | unix.IN_DELETE
)

// byTimes are the files of build tools that decide by other files' times, without opening those.
var byTimes = []string{"Makefile", "makefile", "GNUmakefile", "build.ninja", "Snakefile", "SConstruct", "Rakefile"}

// inputWatch notes which files of a directory are used. A nil one has seen nothing, and so rules nothing out.
type inputWatch struct {
	fd   int
	dirs map[int32]string
}

// watchInputs returns nil if it cannot watch all of a directory that matches a manifest.
func watchInputs(dir string, shipped *pb.Manifest) *inputWatch {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil
	}
	w := &inputWatch{fd, map[int32]string{}}
	for _, e := range shipped.GetEntries() {
		if name := string(e.GetPath()); e.GetKind() == pb.EntryKind_ENTRY_KIND_DIRECTORY {
			watch, err := unix.InotifyAddWatch(fd, filepath.Join(dir, name), uses|unix.IN_DONT_FOLLOW)
			if w.dirs[int32(watch)] = name; err != nil || len(w.dirs) > maxWatched {
				w.close()
				return nil
			}
		}
	}
	return w
}

func (w *inputWatch) close() {
	if w != nil {
		_ = unix.Close(w.fd) // It was only read.
	}
}

// used lists names, each of which stands for all beneath it too. The kernel has queued the events meanwhile.
func (w *inputWatch) used() (names []string) {
	if w == nil {
		return []string{everything}
	}
	for buffer := make([]byte, 64<<10); ; {
		n, err := unix.Read(w.fd, buffer)
		if errors.Is(err, unix.EAGAIN) {
			return slices.Compact(slices.Sorted(slices.Values(names)))
		} else if err != nil {
			return []string{everything}
		}
		for rest := buffer[:n]; len(rest) > 0; {
			var e unix.InotifyEvent
			_, _ = binary.Decode(rest, binary.NativeEndian, &e) // The kernel gives only whole events.
			base, _, _ := bytes.Cut(rest[unix.SizeofInotifyEvent:][:e.Len], []byte{0})
			rest = rest[unix.SizeofInotifyEvent+e.Len:]
			switch {
			case e.Mask&unix.IN_Q_OVERFLOW != 0 || slices.Contains(byTimes, string(base)):
				return []string{everything}
			case len(base) > 0 && e.Mask != unix.IN_ISDIR|unix.IN_OPEN:
				names = append(names, path.Join(w.dirs[e.Wd], string(base)))
			}
		}
	}
}

// inputs lists the shipped files that what a setup has left in dir depends on.
func (w *inputWatch) inputs(dir string, spec *pb.Spec, shipped *pb.Manifest) []string {
	used := w.used()
	return append(used, mentioned(dir, spec, shipped, used)...)
}

// withEdits returns what a setup would leave of the shipment after, given that it left result of before and used these
// names. It returns nil if the setup might do anything else.
func withEdits(result, before, after *pb.Manifest, used []string) *pb.Manifest {
	sameNames := slices.EqualFunc(before.GetEntries(), after.GetEntries(), func(a, b *pb.Entry) bool {
		return bytes.Equal(a.GetPath(), b.GetPath()) && a.GetKind() == b.GetKind() && a.GetMode() == b.GetMode() &&
			bytes.Equal(a.GetTarget(), b.GetTarget()) && (a.GetSize() == 0) == (b.GetSize() == 0)
	})
	if !sameNames {
		return nil
	}
	inputs := fleet.SetOf(used)
	// A file can be linked without being opened, and then be opened by its other name.
	for _, e := range result.GetEntries() {
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK {
			inputs.Add(string(e.GetPath()))
			inputs.Add(string(e.GetTarget()))
		}
	}
	affected := false
	edits := content.Changes(before, after, func(name string) bool {
		for ; name != everything && !inputs.Has(name); name = path.Dir(name) {
			continue
		}
		affected = affected || inputs.Has(name)
		return true
	})
	if affected {
		return nil
	}
	return content.Over(result, edits, 0)
}

// withSameInputs is withEdits for a setup whose spec names its inputs. Any other file may change, come or go.
func withSameInputs(result, before, after *pb.Manifest, inputs []string) *pb.Manifest {
	if slices.ContainsFunc(content.Edited(before, after, nil),
		func(name string) bool { return slices.Contains(inputs, name) }) {
		return nil
	}
	merged, kept := content.Overlay(result, before, after)
	if len(kept) > 0 {
		return nil
	}
	return merged
}
