package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/blob/remote"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxShipBytes stops a slip such as `ship: /home` before anything is read.
const maxShipBytes = 16 * units.GiB

// Shipment is a directory in the fleet's store.
type Shipment struct {
	// Manifest and Digest are what a spec's Ship and ShipDigest take.
	Manifest, Digest string
	Files            int
	// SentBytes leaves out what the store already had.
	Bytes, SentBytes uint64
	// Skipped lists what was left out: .git, and the fleet's own home.
	Skipped []string
}

// Ship stores a directory in the keyspace. The store keeps it for half an hour, and from then on for as long as a program uses it.
func (c *Client) Ship(ctx context.Context, dir string) (*Shipment, error) {
	return c.ship(ctx, c.keyspace, dir, false)
}

func (c *Client) ship(ctx context.Context, keyspace, dir string, dryRun bool) (*Shipment, error) {
	shipment, tree := &Shipment{}, blob.NewTree(dir)
	manifest, err := c.scan(ctx, tree, dir, shipment)
	if err != nil {
		return nil, err
	}
	if shipment.Digest, err = blob.Digest(manifest); err != nil || dryRun {
		return shipment, err
	}
	store := remote.Client{Conn: c.conn, Caller: c.caller, Holder: fleet.Store, Keyspace: keyspace, Patience: c.patience(absentFor)}
	// A store that answers at all is then given time to write.
	if _, err = store.Missing(ctx, []*pb.Chunk{{}}); err == nil {
		store.Patience = 3 * slowFor
		shipment.Manifest, shipment.SentBytes, err = store.Store(ctx, manifest, tree.Read)
	}
	if bus.Transient(err) {
		err = c.explain(ctx, "metrics", err)
	}
	return shipment, err
}

func (c *Client) scan(ctx context.Context, tree *blob.Tree, dir string, shipment *Shipment) (*pb.Manifest, error) {
	home, err := os.Stat(string(c.home))
	if err != nil {
		return nil, err
	}
	if top, err := os.Stat(dir); err == nil && os.SameFile(top, home) {
		return nil, errors.New("it is the fleet's own home, which holds its keys; keep the program in a directory of its own")
	}
	ctx, tooLarge := context.WithCancelCause(ctx)
	defer tooLarge(nil)
	var total int64
	scanned, err := tree.Scan(ctx, blob.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		if path.Base(name) == ".git" || os.SameFile(info, home) {
			shipment.Skipped = append(shipment.Skipped, name)
			return true
		}
		if info.Mode().IsRegular() {
			shipment.Files++
			if total += blob.DiskBytes(info); total > maxShipBytes {
				tooLarge(fmt.Errorf("it holds more than %s; ship only the code, and keep data where the members can read it", units.Size(maxShipBytes)))
			}
		}
		return false
	}})
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err != nil {
		return nil, err
	}
	shipment.Bytes = blob.Bytes(scanned.Manifest)
	return scanned.Manifest, nil
}
