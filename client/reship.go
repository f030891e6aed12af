package client

import (
	"context"
	"fmt"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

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
