//go:build linux

package disk

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/setups"

	"cmp"
	"context"
	"errors"
	"slices"
)

// The folders of a member's directory that are charged to users.
const (
	Directories = "directories"
	Setups      = "setups"
	Homes       = "homes"
	Layers      = "layers"
)

// Directory is what a Meter is told of a working directory.
type Directory struct {
	Name string
	Use  *Use
	// User may be empty, if it is known only from an old record.
	User  string
	Needs *pb.Needs
	// UsesHome says that something runs in it, or is about to.
	UsesHome bool
	// Released ones are being deleted, or wait to be reused and will be deleted as soon as they see a shortage.
	Released bool
	// Release is set for an orphan, and has it deleted before its day is up.
	Release func()
}

// user is who a directory counts against. Where nothing says, its keyspace is likely to be theirs.
func (d Directory) user() string { return cmp.Or(d.User, leadingName(d.Name)) }

// leadingName is the name with which that of a directory or a HOME begins.
func leadingName(file string) string {
	if i := strings.IndexFunc(file, func(r rune) bool { return fleet.CheckName("a"+string(r)) != nil }); i >= 0 {
		return file[:i]
	}
	return file
}

// counter counts each file once, however many names it has.
type counter struct {
	ctx    context.Context //nolint:containedctx // It lasts for one walk.
	linked map[content.FileID]bool
}

func (c counter) first(id content.FileID) bool {
	seen := c.linked[id]
	c.linked[id] = true
	return !seen
}

// walk leaves out what it cannot read.
func (c counter) walk(dir string, except ...string) (total uint64) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return c.ctx.Err()
		}
		if entry.IsDir() && slices.Contains(except, path) {
			return fs.SkipDir
		}
		if info, err := entry.Info(); err == nil {
			if stat, _ := info.Sys().(*syscall.Stat_t); info.IsDir() || stat.Nlink == 1 || c.first(content.IDOf(info)) {
				total += uint64(content.DiskBytes(info))
			}
		}
		return c.ctx.Err()
	})
	return total
}

// charges returns what lies in working directories, and all the rest.
func (m *Meter) charges(count counter, directories []Directory, kept []setups.Kept) (own, shared []enforce.Charge) {
	in := func(names ...string) string { return filepath.Join(m.Dir, filepath.Join(names...)) }
	outside, users := m.outsideBytes(count), map[string]string{}
	for _, d := range directories {
		work := in(Directories, d.Name, "work")
		bytes, beside := count.walk(work), count.walk(filepath.Dir(work), work)+outside[d.Name]
		delete(outside, d.Name)
		d.Use.Holds(bytes)
		d.Use.set(&d.Use.beside, beside)
		own, users[d.Name] = append(own, d.charge(bytes+beside)), d.user()
	}
	// Those that were used longest ago go first.
	for _, setup := range slices.Backward(kept) {
		c := enforce.Charge{Kind: enforce.Setup, Bytes: count.walk(setup.Dir), Directories: setup.Users}
		if setup.Remove != nil {
			c.Kind, c.Delete = enforce.Cache, setup.Remove
		} else if len(setup.Users) > 0 {
			c.User = users[setup.Users[0]]
		}
		shared = append(shared, c)
	}
	gates, _ := os.ReadDir(in(Homes)) // Then there are none.
	for _, gate := range gates {
		shared = append(shared, m.chargeHome(count, in(Homes, gate.Name()), directories))
	}
	records := count.walk(m.Dir, in(Directories), in(Setups), in(Homes), in(Layers),
		supervisor.RunDir(m.Supervisor.Dir, ""))
	for _, bytes := range outside {
		records += bytes
	}
	return own, append(shared, enforce.Charge{Kind: enforce.Records, Bytes: records})
}

func (d Directory) charge(bytes uint64) enforce.Charge {
	c := enforce.Charge{User: d.user(), Bytes: bytes, Directories: []string{d.Name}}
	// Only a directory's own reconciler deletes it, so it has not gone when Delete returns.
	switch {
	case d.Released:
		c = enforce.Charge{Kind: enforce.Cache, Bytes: bytes, Delete: func() bool { return false }}
	case d.Release != nil:
		c.Kind, c.Delete = enforce.Orphan, func() bool { d.Release(); return false }
	case d.Needs.GetRevocable():
		c.Revocable = true
	default:
		c.Booked = d.Needs.GetDiskBytes()
	}
	return c
}

// outsideBytes says what each directory's runs hold elsewhere: output that waits to be sent, and deleted files.
func (m *Meter) outsideBytes(count counter) map[string]uint64 {
	bytes := map[string]uint64{}
	info, err := os.Stat(m.Dir)
	if err != nil {
		return bytes
	}
	device := content.IDOf(info).Device
	add := func(directory string, f proc.Deleted) {
		if count.first(content.FileID{Device: device, Inode: f.Inode}) {
			bytes[directory] += f.Bytes
		}
	}
	runs, _ := m.Supervisor.Runs(func(run *pb.Run) bool { return !run.GetEnded() || run.GetOutputBytes() > 0 })
	if len(runs) == 0 {
		return bytes
	}
	found, _ := m.Finder.Find() // Then only files that have a name count.
	for _, run := range runs {
		directory := run.GetLaunch().GetDirectory()
		bytes[directory] += count.walk(supervisor.RunDir(m.Supervisor.Dir, run.GetLaunch().GetKey()))
		for _, pid := range found[proc.Tag(run.GetTag())] {
			for _, f := range proc.DeletedFiles(pid, device) {
				add(directory, f)
			}
		}
	}
	for _, f := range proc.DeletedFiles(os.Getpid(), device) {
		if rest, ours := strings.CutPrefix(f.Name, filepath.Join(m.Dir, Directories)+"/"); ours {
			directory, _, _ := strings.Cut(rest, "/")
			add(directory, f)
		}
	}
	return bytes
}

func usingHome(user string, directories []Directory) (names []string) {
	for _, d := range directories {
		if d.UsesHome && d.user() == user {
			names = append(names, d.Name)
		}
	}
	return names
}

func (m *Meter) chargeHome(count counter, gate string, directories []Directory) enforce.Charge {
	user := leadingName(filepath.Base(gate))
	c := enforce.Charge{Kind: enforce.Home, User: user, Bytes: count.walk(gate)}
	if c.Bytes >= alwaysRoom {
		if c.Directories = usingHome(user, directories); len(c.Directories) == 0 {
			c.Delete = func() bool { return m.emptyHome(user, gate) }
		}
	}
	return c
}

// emptyHome moves a HOME aside under the lock that each launch takes, so that no guest sees it half gone.
func (m *Meter) emptyHome(user, gate string) bool {
	home, old := filepath.Join(gate, "home"), filepath.Join(gate, "old")
	err := content.RemoveAll(old)
	m.Homes.Lock()
	directories, _ := m.Directories()
	idle := err == nil && len(usingHome(user, directories)) == 0
	if idle {
		err = errors.Join(os.Rename(home, old), os.Mkdir(home, 0o700))
	}
	m.Homes.Unlock()
	if err = errors.Join(err, content.RemoveAll(old)); err != nil {
		m.Log.Warn("cannot empty a HOME", "directory", home, "error", err)
	} else if idle {
		m.Log.Info("emptied a HOME, as the member is short of the disk that it lends", "user", user)
	}
	return idle && err == nil
}

// Layer is what a Meter is told of a layer.
type Layer struct {
	// Tenant begins with its user's name.
	Tenant string
	Bytes  uint64
	// Directories are those that need it.
	Directories []string
	// Remove is nil unless it is surely unused. It reports whether it has gone.
	Remove func() bool
}

// chargeLayers counts one that is in use as a setup's result is.
func (m *Meter) chargeLayers() (charges []enforce.Charge) {
	for _, layer := range m.Layers() {
		c := enforce.Charge{Kind: enforce.Cache, Bytes: layer.Bytes, Delete: layer.Remove}
		if layer.Remove == nil {
			c.Kind, c.User, c.Directories = enforce.Setup, leadingName(layer.Tenant), layer.Directories
		}
		charges = append(charges, c)
	}
	return charges
}
