//go:build linux

package agent

import (
	"cmp"
	"context"
	"path/filepath"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/layers"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const (
	// layerGrant and a manifest's id ask a member for a layer. No directory's name has a colon.
	layerGrant = "layer:"
	// holderPatience is how long a silent holder keeps a guest waiting before another is asked.
	holderPatience = 5 * time.Second
)

func (a *agent) openLayers() (err error) {
	a.runtime.Layers.Holders, a.runtime.Layers.Reconcilers =
		a.holders, func() []*reconcile.Reconciler { return a.member.All() }
	a.runtime.Layers.Cache, err = layers.Open(layers.Config{
		Dir: filepath.Join(a.Dir, disk.Layers), Room: a.disk.Room, Chunks: &a.files.Cache, Log: a.Log,
		Changed: func() {
			a.runtime.Layers.Changed()
			a.Tell(reconcile.Soon)
		},
	})
	return err
}

// holders fetches a layer from the members that have it, and else from the submitter, if that is named, or the store.
func (a *agent) holders(key layers.Key, submitter string) *layers.Holders {
	client := func(holder, grant string) content.Source {
		return remote.Client{
			Conn: a.chunks, Caller: a.name, Holder: holder, Grant: grant, Keyspace: key.Keyspace, Patience: holderPatience,
		}
	}
	return &layers.Holders{
		Origin: client(cmp.Or(submitter, fleet.Store), key.Manifest),
		Member: func(name string) content.Source { return client(name, layerGrant+key.Manifest) },
		Ask: func(ctx context.Context) (*pb.LayerHolders, error) {
			holders := &pb.LayerHolders{}
			return holders, a.ask(ctx, bus.Holders, &pb.GrantRequest{Keyspace: key.Keyspace, Manifest: key.Manifest}, holders)
		},
	}
}

// serveChunks gives a layer to the members that the leader has granted it, and leaves the rest to the directories.
func (a *agent) serveChunks(ctx context.Context, req remote.Request) ([]byte, error) {
	manifest, isLayer := strings.CutPrefix(req.GetGrant(), layerGrant)
	if !isLayer {
		return a.files.Serve(ctx, req)
	}
	if req.Op != remote.OpGet || !fleet.IsManifest(manifest) || !a.mayRead(ctx, req.Caller, req.Keyspace, manifest) {
		return nil, fleet.Refuse(fleet.Forbidden, "%s has no word from the leader that %s may read that layer",
			a.name, req.Caller)
	}
	return req.Answer(ctx, a.runtime.Layers.Cache.Serve(ctx, req.Keyspace, manifest))
}

// driverCheck is the last look at the member's CDI specifications. It belongs to the goroutine that beats.
type driverCheck struct {
	at  time.Time
	why string
}

// noImageDriver says why an image could not be given the driver of this many cards, or returns "".
func (a *agent) noImageDriver(cards int) string {
	if cards > 0 && time.Since(a.driver.at) > time.Minute {
		a.driver = driverCheck{at: time.Now()}
		if _, err := layers.Driver(); err != nil {
			a.driver.why = reconcile.Brief(err.Error())
		}
	}
	return a.driver.why
}
