//go:build linux

// Package setups keeps what tasks' setups leave on a member.
//
// A task's setup runs in a directory and a HOME of its own, once on each member for the same command and inputs. Every
// subtask then starts from a copy of that directory, and shares that HOME, so no other setup can undo this one.
package setups

import (
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	"cmp"
	"context"
	"errors"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/protobuf/proto"
)

const (
	keepCount = 8
	keepFor   = 14 * 24 * time.Hour
	// remembered bounds the specs whose result is known without a look at the disk.
	remembered = 16
)

// Cache is one member's setups.
type Cache struct {
	dir    string
	seenAt func(*pb.Spec) string
	chunks *content.Cache
	log    *slog.Logger
	found  *lru.Cache[string, *Result]
	// running holds a turn for each directory in which a setup is being run, or that is being removed.
	running sync.Map
}

// turn is what one caller does and others wait for. err may be read once done is closed.
type turn struct {
	done chan struct{}
	err  error
}

// Result is what a setup left in Dir, with the edits that have been shipped since and that it does not depend on.
type Result struct {
	Dir      string
	Manifest *pb.Manifest
}

// Shipment fetches a spec's shipped code.
type Shipment func() (*pb.Manifest, error)

// New returns the Cache in dir, and adds the results that it finds to chunks. seenAt gives the path at which a spec's
// commands see their directory, or "" if that is its real one.
func New(dir string, seenAt func(*pb.Spec) string, chunks *content.Cache, log *slog.Logger) *Cache {
	found, _ := lru.New[string, *Result](remembered) // It refuses only a size of nothing.
	return &Cache{dir: dir, seenAt: seenAt, chunks: chunks, log: log, found: found}
}

// Beside a setup's working directory and HOME lie what it was given, the names of that which it used, and last what it
// left.
func workDir(dir string) string      { return filepath.Join(dir, "work") }
func shippedFile(dir string) string  { return filepath.Join(dir, "shipped") }
func inputsFile(dir string) string   { return filepath.Join(dir, "inputs") }
func finishedFile(dir string) string { return filepath.Join(dir, "manifest") }

// prefix is named by all but the shipped files that could change what a setup does, and by who it runs as.
func (c *Cache) prefix(spec *pb.Spec) string {
	key := &pb.Spec{
		Keyspace: spec.GetKeyspace(), User: spec.GetUser(), Pool: spec.GetPool(), Demoted: spec.GetDemoted(),
		Setup: spec.GetSetup(), Env: maps.Clone(spec.GetEnv()), Secrets: spec.GetSecrets(), Workdir: c.seenAt(spec),
		Layers:      spec.GetLayers(),
		SetupInputs: spec.GetSetupInputs(),
	}
	delete(key.GetEnv(), fleet.DownloadTokens)
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(key) // It came to us encoded.
	return filepath.Join(c.dir, content.Sum(encoded).String()[:24]+"-")
}

// DirFor is where a spec's setup runs, if no earlier one will do.
func (c *Cache) DirFor(spec *pb.Spec) string {
	return c.prefix(spec) + content.Sum([]byte(cmp.Or(spec.GetShipDigest(), spec.GetShip()))).String()[:24]
}

// Find returns nil for a spec whose setup has not finished here, or that has none.
func (c *Cache) Find(spec *pb.Spec, shipment Shipment) (*Result, error) {
	if len(spec.GetSetup()) == 0 {
		return nil, nil
	}
	key := c.DirFor(spec)
	if made, known := c.found.Get(key); known && markUsed(made) {
		return made, nil
	}
	c.found.Remove(key)
	made, err := c.search(spec, shipment)
	if made == nil || !markUsed(made) {
		return nil, err
	}
	c.found.Add(key, made)
	return made, nil
}

// markUsed reports whether the result is still there.
func markUsed(made *Result) bool {
	return !errors.Is(os.Chtimes(finishedFile(made.Dir), time.Now(), time.Now()), fs.ErrNotExist)
}

// search takes a spec's own or else the oldest that will do, so that a subtask is given the same one for as long as it
// runs.
func (c *Cache) search(spec *pb.Spec, shipment Shipment) (*Result, error) {
	own, prefix := c.DirFor(spec), c.prefix(spec)
	dirs := slices.DeleteFunc(c.dirs(), func(dir string) bool { return dir == own || !strings.HasPrefix(dir, prefix) })
	slices.SortFunc(dirs, func(x, y string) int { return modified(inputsFile(x)).Compare(modified(inputsFile(y))) })
	for _, dir := range slices.Insert(dirs, 0, own) {
		left, err := content.ReadManifest(finishedFile(dir))
		if err != nil || content.Check(left) != nil {
			continue
		}
		made := &Result{dir, left}
		if dir != own {
			if made.Manifest, err = adapt(dir, left, spec.GetSetupInputs(), shipment); err != nil {
				return nil, err
			}
		}
		if made.Manifest != nil {
			c.chunks.Add(spec.GetKeyspace(), dir, content.ReaderOf(workDir(dir), left))
			return made, nil
		}
	}
	return nil, nil
}

// adapt returns what the setup in dir would have left of another shipment, or nil if that cannot be known.
func adapt(dir string, left *pb.Manifest, inputs []string, shipment Shipment) (*pb.Manifest, error) {
	before, errBefore := content.ReadManifest(shippedFile(dir))
	used, errUsed := os.ReadFile(inputsFile(dir))
	if errBefore != nil || errUsed != nil {
		return nil, nil //nolint:nilerr // Then the setup runs again.
	}
	after, err := shipment()
	if err != nil {
		return nil, err
	}
	if len(inputs) > 0 {
		return withSameInputs(left, before, after, inputs), nil
	}
	return withEdits(left, before, after, strings.Split(string(used), "\x00")), nil
}

func (c *Cache) dirs() (dirs []string) {
	entries, _ := os.ReadDir(c.dir) // No setup has run yet.
	for _, entry := range entries {
		dirs = append(dirs, filepath.Join(c.dir, entry.Name()))
	}
	return dirs
}

func modified(path string) (at time.Time) {
	if info, err := os.Stat(path); err == nil {
		at = info.ModTime()
	}
	return at
}

// exclusively calls do, unless another caller is at work in dir. Either way it returns the turn of whoever has it.
func (c *Cache) exclusively(dir string, do func() error) (t *turn, own bool) {
	t = &turn{done: make(chan struct{})}
	if theirs, taken := c.running.LoadOrStore(dir, t); taken {
		t, _ = theirs.(*turn)
		return t, false
	}
	t.err = do()
	c.running.Delete(dir)
	close(t.done)
	return t, true
}

// Once returns when a spec's setup has finished on this member, whoever ran it. It calls run if nobody has, and
// waiting if someone else is running it.
func (c *Cache) Once(
	ctx context.Context, spec *pb.Spec, shipment Shipment, run func(*Run) error, waiting func(),
) error {
	for dir := c.DirFor(spec); ctx.Err() == nil; {
		if made, err := c.Find(spec, shipment); err != nil {
			return fmt.Errorf("could not be given its files: %w", err)
		} else if made != nil {
			break
		}
		t, own := c.exclusively(dir, func() error {
			r := &Run{Work: workDir(dir), dir: dir}
			defer func() { r.watch.close() }()
			if err := run(r); err != nil {
				return err
			}
			return r.keep(ctx, spec)
		})
		if !own {
			waiting()
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-t.done:
			}
		}
		if own && t.err != nil || errors.Is(t.err, reconcile.ErrSetup) {
			return t.err
		}
	}
	return ctx.Err()
}

// Run is one run of a setup, in the directory Work.
type Run struct {
	Work    string
	dir     string
	watch   *inputWatch
	shipped *pb.Manifest
}

// Begin clears away any earlier run, has fill put the shipped code in Work, and notes from then on which of it is used.
// It is left out for a run that an earlier agent began, which then depends on everything.
func (r *Run) Begin(shipped *pb.Manifest, fill func() error) error {
	err := errors.Join(content.RemoveAll(r.dir), os.MkdirAll(filepath.Dir(r.dir), 0o711), os.Mkdir(r.dir, 0o700))
	if err != nil {
		return err
	}
	if err := errors.Join(fill(), content.WriteManifest(shippedFile(r.dir), shipped)); err != nil {
		return err
	}
	r.watch, r.shipped = watchInputs(r.Work, shipped), shipped
	return nil
}

// keep flushes the whole file system, which covers what the setup put in HOME.
func (r *Run) keep(ctx context.Context, spec *pb.Spec) error {
	used, tree := strings.Join(r.watch.inputs(r.Work, spec, r.shipped), "\x00"), content.NewTree(r.Work)
	scanned, err := tree.Scan(ctx, content.ScanOptions{})
	if err == nil {
		err = errors.Join(tree.Flush(), home.WriteFile(inputsFile(r.dir), []byte(used)))
	}
	if err == nil {
		err = content.WriteManifest(finishedFile(r.dir), scanned.Manifest)
	}
	if err != nil {
		return fmt.Errorf("could not keep what its setup made: %w", err)
	}
	return nil
}
