//go:build linux

// Package workdir fills a member's working directories, and lets others read them.
//
// Whatever a directory is to hold is first put as Files: a manifest, and a source of its chunks. Fill chooses the
// source of a new directory, and Materialize does the rest. The package decides nothing about when, and keeps no
// record.
package workdir

import (
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/seal"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	"context"
	"errors"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/setups"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
)

// BriefPatience keeps a store that is away from holding up a cancel or a move.
const BriefPatience = 10 * time.Second

// Config is what directories need of their member.
type Config struct {
	// Dir is the member's own directory.
	Name, Dir string
	// Chunks is a connection of its own, so that nothing on Control waits behind one.
	Control, Chunks *nats.Conn
	Tracer          trace.Tracer
	Log             *slog.Logger
	Disk            *disk.Meter
	// Spec and DumpKey ask the leader. So does Admits, of whether a caller may reach into a keyspace's guests.
	Spec    func(context.Context, *pb.Order) (*pb.Spec, error)
	DumpKey func(ctx context.Context, directory string) (seal.Key, error)
	Admits  func(ctx context.Context, caller, keyspace string) bool
	// TakeOver gives a directory to the account that a spec runs as. It returns nil if that is the agent's own.
	TakeOver func(spec *pb.Spec, dir string) (*content.Owner, error)
	// SeenAt is the path at which a spec's commands see their directory, or "" if that is its real one.
	SeenAt func(*pb.Spec) string
	// Restores reports whether the member can restore a dump.
	Restores func() bool
}

// Member is all the working directories of one member.
type Member struct {
	Config
	// Cache has the chunks of every directory and setup.
	Cache  content.Cache
	setups *setups.Cache
	memos  *lru.Cache[string, *memo]
	// dirs holds each open Dir by its name.
	dirs sync.Map
}

// New returns a Member with no directory open.
func New(cfg Config) *Member {
	m := &Member{Config: cfg}
	m.setups = setups.New(filepath.Join(cfg.Dir, disk.Setups), cfg.SeenAt, &m.Cache, cfg.Log)
	m.memos, _ = lru.New[string, *memo](remembered) // It refuses only a size of nothing.
	return m
}

// Job is what a directory is being used for, at one moment.
type Job = reconcile.View

// Guest is whoever works in a directory.
type Guest interface {
	// Job is called by those who read the directory of their own accord.
	Job() Job
	// Say tells the user what the work is waiting for.
	Say(format string, args ...any)
	// Writing lists the files that its processes have open for writing, as content.ScanOptions has it.
	Writing() (files content.Writers, complete bool)
}

// Dir is one working directory. One goroutine at a time may change it, while any may read it.
type Dir struct {
	Guest
	Member *Member
	// Path holds Work, the guest's own directory, and all that is kept beside it.
	Name, Path, Work string
	Tree             *content.Tree
	Dump             *criu.Dir
	Use              *disk.Use

	received, ticks atomic.Uint64
	exports         map[string]*export
	// dumping is as much as a dump under way has written. early is what a move's target has fetched of that.
	dumping atomic.Pointer[pb.Manifest]
	early   *content.Scratch
	// seededFor is the spec for which a subtask's directory was first filled.
	seededFor string
	uncut     uncutLogs
}

// Open touches no file: the directory may or may not exist.
func (m *Member) Open(name string, guest Guest) *Dir {
	dir := filepath.Join(m.Dir, disk.Directories, name)
	d := &Dir{Guest: guest, Member: m, Name: name, Path: dir, Work: filepath.Join(dir, "work"), Use: m.Disk.Open()}
	d.Tree, d.Dump = content.NewTree(d.Work), criu.At(filepath.Join(dir, "process"))
	d.exports = newExports(d)
	m.dirs.Store(name, d)
	return d
}

// Remove deletes the directory, or hands it to the next subtask. Its record must have gone first.
func (d *Dir) Remove(ctx context.Context) error {
	if !offer(ctx, d) {
		if err := content.RemoveAll(d.Path); err != nil {
			return err
		}
	}
	d.early.Close()
	d.Use.Close()
	d.Member.Cache.Remove(d.Work)
	d.Member.dirs.Delete(d.Name)
	return nil
}

// Persist makes what has been put in the directory outlast a power cut.
func (d *Dir) Persist() error {
	return errors.Join(d.Tree.Flush(), d.Dump.Persist(), home.SyncDir(d.Path), home.SyncDir(filepath.Dir(d.Path)))
}

// Progress grows for as long as anything is being done for the directory.
func (d *Dir) Progress() uint64 { return d.Tree.Progress() + d.Dump.Tree.Progress() + d.ticks.Load() }

// Tick counts as progress.
func (d *Dir) Tick() { d.ticks.Add(1) }

// Received is how many bytes have come from other machines.
func (d *Dir) Received() uint64 { return d.received.Load() }

// Trace begins a span about a job.
func (m *Member) Trace(ctx context.Context, j Job, name string) (context.Context, func(error, ...attribute.KeyValue)) {
	return tracing.Start(ctx, m.Tracer, name, attribute.String("program", j.Order.GetName()))
}

// Scan lists the guest's files, and so makes their chunks available to its keyspace.
func (d *Dir) Scan(ctx context.Context, j Job, opts content.ScanOptions) (*content.Scanned, error) {
	d.Member.Cache.Add(j.Order.GetKeyspace(), d.Work, d.Tree.Read)
	if points, skip := mountPoints(j), opts.Skip; len(points) > 0 {
		opts.Skip = func(name string, info fs.FileInfo) bool {
			return slices.Contains(points, name) || skip != nil && skip(name, info)
		}
	}
	return d.Tree.Scan(ctx, opts)
}

// mountPoints are the names in a directory at which its guest is shown layers. They are empty, and not the guest's.
func mountPoints(j Job) (names []string) {
	add := func(workdir, path string) {
		if name, inside := strings.CutPrefix(path, workdir+"/"); inside {
			names = append(names, name)
		}
	}
	for _, layer := range j.Spec.GetLayers() {
		add(sandbox.Workdir(j.Spec.GetWorkdir()), layer.GetPath())
	}
	// An order to stop comes with no spec.
	view := j.LastGuest.GetLaunch().GetView()
	for _, layer := range view.GetLayers() {
		add(view.GetWorkdir(), layer.GetPath())
	}
	return names
}

// Files are what a directory is to hold, and where the chunks that the member lacks come from.
type Files struct {
	Manifest *pb.Manifest
	From     content.Source
	// Local has chunks that lie in no directory. It may be nil.
	Local content.Reader
	// Rough lets chunks be missing, as they will be while their guest is still writing.
	Rough bool
}

// Materialize makes the guest's own directory hold some files, and nothing else.
func (d *Dir) Materialize(ctx context.Context, j Job, files Files) (fetched content.Fetched, err error) {
	var owner *content.Owner
	// An order to stop comes with no spec. Nothing runs under it, and a later launch hands the files over.
	if err = os.MkdirAll(d.Path, 0o700); err == nil && j.Spec != nil {
		owner, err = d.Member.TakeOver(j.Spec, d.Work)
	}
	if err != nil {
		return fetched, err
	}
	if fetched, err = d.fill(ctx, j, d.Tree, files, owner); !errors.Is(err, reconcile.ErrNoRoom) {
		d.Use.Holds(content.Bytes(files.Manifest))
		d.Member.Cache.Add(j.Order.GetKeyspace(), d.Work, d.Tree.Read)
	}
	return fetched, err
}

// fill is how any tree gets its files: from the member's cache where it can, and within the disk that the owner lends.
func (d *Dir) fill(
	ctx context.Context, j Job, tree *content.Tree, files Files, owner *content.Owner,
) (content.Fetched, error) {
	local := d.Member.Cache.Reader(j.Order.GetKeyspace())
	if files.Local != nil {
		local = content.FirstOf(files.Local, local)
	}
	var reserved uint64
	defer func() { d.Member.Disk.Release(reserved) }()
	fetched, err := tree.Materialize(ctx, files.Manifest, files.From, content.Options{
		Rough: files.Rough, Owner: owner,
		Local: func(hash content.Hash) []byte { d.Tick(); return local(hash) },
		Room: func(bytes uint64) (err error) {
			if err = d.Member.Disk.Reserve(bytes); err == nil {
				reserved = bytes
			}
			return err
		},
	})
	d.received.Add(fetched.Bytes)
	return fetched, err
}

// ReadAtMost reads one byte more than most, so that too much shows. A file that is missing is empty, and no link leads
// out of dir.
func ReadAtMost(dir, name string, most int64) ([]byte, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	f, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, most+1))
}
