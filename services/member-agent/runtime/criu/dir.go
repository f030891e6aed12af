//go:build linux

// Package criu turns a guest's processes into files with CRIU, and makes such files fit to be restored from.
//
// A guest can never write a dump: it lies behind a directory that only root may enter, and is shown to a restore
// read-only. Nor is one ever trusted, since it may come from any member. Package sandbox holds that line.
package criu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	format          = 1
	descriptionFile = "sublet.pb"
	// durable stands in the stamp for a boot's id, once the dump would outlast a power cut.
	durable = "durable"
	// maxParsed bounds each file that is read whole.
	maxParsed = 64 << 20
)

// Dir is where one working directory's dump is kept. It does not exist until there is one.
type Dir struct {
	top string
	// Tree is the part that travels.
	Tree *content.Tree
	// preDumped is set from a PreDump until the files are next replaced. No other agent's is built on.
	preDumped atomic.Bool
}

// At returns the Dir with this path.
func At(top string) *Dir {
	d := &Dir{top: top}
	d.Tree = content.NewTree(d.Files())
	return d
}

// Files is the folder that travels.
func (d *Dir) Files() string { return filepath.Join(d.top, "image") }

func (d *Dir) adapted() string { return filepath.Join(d.top, "adapted") }

func (d *Dir) stamp() string { return filepath.Join(d.top, "current") }

// Make creates it, empty.
func (d *Dir) Make() error {
	return errors.Join(os.MkdirAll(d.top, 0o700), os.MkdirAll(d.Files(), 0o755))
}

// Current reports whether there is a dump, and nothing has run in the working directory since it was taken.
func (d *Dir) Current() bool {
	stamp, err := os.ReadFile(d.stamp())
	return err == nil && (string(stamp) == durable || string(stamp) == proc.BootID())
}

// MarkCurrent does nothing if there is no dump.
func (d *Dir) MarkCurrent() error {
	if _, err := os.Stat(filepath.Join(d.Files(), descriptionFile)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return os.WriteFile(d.stamp(), []byte(proc.BootID()), 0o600)
}

// Outdate must be called before anything runs in the working directory.
func (d *Dir) Outdate() error {
	d.preDumped.Store(false)
	stamp, err := os.ReadFile(d.stamp())
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err = os.Remove(d.stamp()); err != nil || string(stamp) != durable {
		return err
	}
	return home.SyncDir(d.top)
}

// Persist makes a current dump outlast a power cut. It goes with all that the guest has written,
// so the whole file system is flushed.
func (d *Dir) Persist() error {
	if stamp, _ := os.ReadFile(d.stamp()); string(stamp) != proc.BootID() {
		return nil
	}
	dir, err := os.Open(d.top)
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Syncfs(int(dir.Fd())), dir.Close()); err != nil {
		return err
	}
	return home.WriteFile(d.stamp(), []byte(durable))
}

// Settle is Outdate for a guest that is about to be thawed, and so waits for any dump of it.
func (d *Dir) Settle() error { return d.locked(d.Outdate) }

// Clear removes the dump. The directories stay, since a sandbox may have one mounted.
func (d *Dir) Clear() error { return d.locked(d.clear) }

func (d *Dir) locked(do func() error) error {
	unlock, err := d.lock()
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unlock.Close()
	return do()
}

func (d *Dir) clear() error {
	if err := d.Outdate(); err != nil {
		return err
	}
	d.Tree.Lend()
	return errors.Join(empty(d.Files()), empty(d.adapted()))
}

func empty(dir string) (err error) {
	entries, _ := os.ReadDir(dir) // It has never been made.
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
	}
	return err
}

// lock opens the dump's directory. A dump keeps that open, so this waits for one that an earlier agent has left going.
func (d *Dir) lock() (*os.File, error) {
	dir, err := os.Open(d.Files())
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// Describe returns nil if there is no dump.
func (d *Dir) Describe() (*pb.Image, error) { return readDescription(d.Files()) }

func readDescription(dir string) (*pb.Image, error) {
	data, err := readSmall(filepath.Join(dir, descriptionFile))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	dump := &pb.Image{}
	if err = errors.Join(err, proto.Unmarshal(data, dump)); err != nil {
		return nil, fmt.Errorf("its dump is damaged: %w", err)
	}
	if dump.GetFormat() != format {
		return nil, fmt.Errorf("its dump has format %d and this release reads %d; upgrade sublet", dump.GetFormat(), format)
	}
	return dump, nil
}

func readSmall(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && info.Size() > maxParsed {
		return nil, fmt.Errorf("%s is too large", filepath.Base(path))
	}
	return os.ReadFile(path)
}

// Plain returns a manifest of a dump with modes of our own choosing.
// It refuses anything but files, since root will open them by name.
func Plain(manifest *pb.Manifest) (*pb.Manifest, error) {
	plain := proto.CloneOf(manifest)
	plain.Entries[0].Mode = 0o755
	for _, entry := range plain.GetEntries()[1:] {
		if entry.Mode = 0o644; entry.GetKind() != pb.EntryKind_ENTRY_KIND_FILE {
			return nil, fmt.Errorf("its dump holds %.80q, which is no plain file", entry.GetPath())
		}
	}
	return plain, nil
}
