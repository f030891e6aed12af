package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/bring"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/ignore"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// DefaultShipLimit stops a slip, such as a data set beside the code, before anything is read.
	DefaultShipLimit = 2 * units.GiB
	// bytesPerName counts against the limit for every name, so that a great many small files are caught too.
	bytesPerName  = 16 * units.KiB
	progressEvery = 100 * time.Millisecond
)

// ShipOptions tunes shipping.
type ShipOptions struct {
	// Limit is the size past which a directory is refused. Zero is DefaultShipLimit.
	Limit uint64
	// Progress is called now and then, from another goroutine, while files are read and then while they are sent.
	Progress func(sending bool, done, total uint64)
	// Layers are those of the work. Their files are not shipped as code too.
	Layers []*pb.Layer
	// Also names files and directories inside it that are shipped even if git ignores them.
	Also []string
	// Over is the manifest of an earlier shipment. This one is then the same, but for the files that Only names.
	Over string
	Only func(name string) bool
}

// Shipment is a directory in the fleet's store.
type Shipment struct {
	// Dir is the directory here, as it was named.
	Dir string
	// Manifest and Digest are what a spec's Ship and ShipDigest take.
	Manifest, Digest string
	// Workdir is what a spec's takes: the directory's absolute path, at which guests then see their copy.
	Workdir string
	Files   int
	// SentBytes leaves out what the store already had.
	Bytes, SentBytes uint64
	// Skipped lists what was left out: what .gitignore and .subletignore name, .git, sublet-out and the fleet's own home.
	Skipped []string
	// Outward lists the symbolic links that lead out of the directory. They are shipped as links.
	Outward []string
	// Revision is what a program's takes. It is nil outside a git repository.
	Revision *pb.Revision
	// GitErr says why git could not be asked what it tracks. Files that .gitignore names were then left out,
	// tracked or not.
	GitErr error

	listing *pb.Manifest
}

// Ship stores a directory in the keyspace.
// The store keeps it for half an hour, and from then on for as long as some work uses it.
func (c *Client) Ship(ctx context.Context, dir string, opts ShipOptions) (*Shipment, error) {
	return c.ship(ctx, c.keyspace, dir, opts, false)
}

func (c *Client) ship(ctx context.Context, keyspace, dir string, opts ShipOptions, dryRun bool) (*Shipment, error) {
	shipment, tree := &Shipment{Dir: dir, Workdir: workdir(dir)}, content.NewTree(dir)
	var found, sent, toSend atomic.Uint64
	defer opts.report(func() (bool, uint64, uint64) {
		if toSend.Load() > 0 {
			return true, sent.Load(), toSend.Load()
		}
		return false, min(tree.Progress(), found.Load()), found.Load()
	})()
	err := c.scan(ctx, tree, opts, shipment, &found)
	if err != nil {
		return nil, err
	}
	if opts.Over != "" {
		earlier, err := c.manifest(ctx, opts.Over)
		if err != nil {
			return nil, err
		}
		shipment.listing = content.Over(earlier, content.Changes(earlier, shipment.listing, opts.Only), 0)
		shipment.Files, shipment.Bytes = len(content.Files(shipment.listing)), content.Bytes(shipment.listing)
	}
	if shipment.Digest, err = content.Digest(shipment.listing); err != nil || dryRun {
		return shipment, err
	}
	shipment.Manifest, err = c.store(ctx, keyspace, shipment.listing, func(hash content.Hash) []byte {
		data := tree.Read(hash)
		sent.Add(uint64(len(data)))
		return data
	}, toSend.Store)
	shipment.SentBytes = sent.Load()
	return shipment, err
}

// workdir is the path that a program in dir would find for it, or "" if a spec cannot hold that.
func workdir(dir string) string {
	path, err := filepath.Abs(dir)
	if path = home.Resolve(path); err != nil || definition.CheckWorkdir(path) != nil {
		return ""
	}
	return path
}

func (o ShipOptions) report(state func() (sending bool, done, total uint64)) (stop func()) {
	if o.Progress == nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for bus.Pause(ctx, progressEvery) {
			o.Progress(state())
		}
	}()
	return func() { cancel(); <-stopped }
}

func (c *Client) holder(name, keyspace, grant string) remote.Client {
	return remote.Client{
		Conn: c.conn, Caller: c.caller, Holder: name, Keyspace: keyspace, Grant: grant, Patience: c.timeout(slowFor),
	}
}

// store uploads what the store lacks of a manifest, and tells begin how much that is.
func (c *Client) store(
	ctx context.Context, keyspace string, manifest *pb.Manifest, read content.Reader, begin func(bytes uint64),
) (string, error) {
	encoded, err := content.Encode(manifest)
	if err != nil {
		return "", err
	}
	store := c.holder(fleet.Store, keyspace, "")
	// A store that answers at all is then given time to write.
	store.Patience = c.timeout(absentFor)
	missing, err := store.Missing(ctx, append(content.Chunks(manifest), encoded.Chunks...))
	if err == nil && len(missing) > 0 {
		begin(content.Size(missing))
		store.Patience = 3 * slowFor
		_, _, err = store.Store(ctx, manifest, read)
	}
	if bus.Transient(err) {
		err = c.explain(ctx, fleet.Store, err)
	}
	return encoded.ID, err
}

func (c *Client) scan(ctx context.Context, tree *content.Tree, opts ShipOptions, shipment *Shipment,
	found *atomic.Uint64,
) error {
	dir, limit := shipment.Dir, cmp.Or(opts.Limit, DefaultShipLimit)
	code := bring.CodeBeside(shipment.Workdir, opts.Layers)
	home, err := os.Stat(string(c.home))
	if err != nil {
		return err
	}
	if top, err := os.Stat(dir); err == nil && os.SameFile(top, home) {
		return errors.New("it is the fleet's own home, which holds its keys; keep the work in a directory of its own")
	}
	ctx, refuse := context.WithCancelCause(ctx)
	defer refuse(nil)
	rules, weights, total := ignore.New(dir), map[string]uint64{}, uint64(0)
	rules.Also(opts.Also)
	scanned, err := tree.Scan(ctx, content.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		if code.Covered(name) || opts.Over != "" && !info.IsDir() && !opts.Only(name) {
			return true
		}
		if rules.Skip(name, info.IsDir()) && !code.Needed(name) || os.SameFile(info, home) {
			if info.IsDir() {
				name += "/"
			}
			shipment.Skipped = append(shipment.Skipped, name)
			return true
		}
		weight := uint64(bytesPerName)
		if info.Mode().IsRegular() {
			size := uint64(min(content.DiskBytes(info), info.Size()))
			shipment.Files, weight = shipment.Files+1, max(weight, size)
			found.Add(size)
		}
		if info.Mode()&fs.ModeSymlink != 0 && leadsOut(dir, name) && !code.Shows(name) {
			shipment.Outward = append(shipment.Outward, name)
		}
		top, _, _ := strings.Cut(name, "/")
		if weights[top], total = weights[top]+weight, total+weight; total > limit && ctx.Err() == nil {
			refuse(tooLarge(weights, limit))
		}
		return false
	}})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; list it in .subletignore", err)
	}
	if err = cmp.Or(err, rules.Err()); err != nil {
		return err
	}
	shipment.listing, shipment.Bytes = scanned.Manifest, content.Bytes(scanned.Manifest)
	shipment.Revision = rules.Revision(ctx)
	shipment.GitErr = rules.GitErr()
	return nil
}

// leadsOut lets an absolute link into the directory pass, since guests see their copy at the same path.
func leadsOut(dir, link string) bool {
	to, err := os.Readlink(filepath.Join(dir, link))
	if filepath.IsAbs(to) {
		to, err = filepath.Rel(workdir(dir), to)
	} else {
		to = filepath.Join(filepath.Dir(link), to)
	}
	return err != nil || !filepath.IsLocal(to)
}

func tooLarge(weights map[string]uint64, limit uint64) error {
	largest := slices.MaxFunc(slices.Sorted(maps.Keys(weights)),
		func(a, b string) int { return cmp.Compare(weights[a], weights[b]) })
	return fmt.Errorf("it holds more than %s or %d names, above all in %s; "+
		"name data with --data, list it in .subletignore, or raise --ship-limit",
		units.Size(limit), limit/bytesPerName, largest)
}

// Code is what a Modification takes, for RetryWith to run what failed on this shipment.
func (s *Shipment) Code() *pb.Code {
	return &pb.Code{Ship: s.Manifest, ShipDigest: s.Digest, Revision: s.Revision}
}

// Edited lists the files in which a directory differs from what a task was shipped, but for those that the task itself
// has made and that were brought back. It uploads nothing.
func (c *Client) Edited(ctx context.Context, task *pb.WorkDetail, dir string) ([]string, error) {
	spec := task.GetRecipe().GetSpec()
	if spec.GetShip() == "" {
		return nil, fmt.Errorf("%s is not a task that was shipped a directory", task.GetName())
	}
	shipped, err := c.manifest(ctx, spec.GetShip())
	if err != nil {
		return nil, err
	}
	limit := DefaultShipLimit + content.Bytes(shipped) + bytesPerName*uint64(len(shipped.GetEntries()))
	now, err := c.ship(ctx, c.keyspace, dir, ShipOptions{Limit: limit, Layers: spec.GetLayers()}, true)
	if err != nil || now.Digest == spec.GetShipDigest() {
		return nil, err
	}
	var made *pb.Manifest
	if results := task.GetResults(); task.GetSummary().GetSingle() && len(results) > 0 && results[0].GetOutput() != "" {
		if made, err = c.manifest(ctx, results[0].GetOutput()); err != nil {
			return nil, err
		}
	}
	return content.Edited(shipped, now.listing, made), nil
}

func (c *Client) manifest(ctx context.Context, id string) (*pb.Manifest, error) {
	store := c.holder(fleet.Store, c.keyspace, id)
	store.Patience = c.timeout(absentFor)
	manifest, _, err := content.Fetch(ctx, store, id)
	return manifest, err
}
