package client

import (
	"context"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Items returns the lines that up to 1,000 subtasks of a task's current step were given, by index.
// It is empty if the step has no list.
func (c *Client) Items(ctx context.Context, work *pb.WorkDetail, indexes []uint32) (map[uint32]string, error) {
	req := &pb.ItemsRequest{Keyspace: work.GetKeyspace(), Manifest: work.GetTask().GetItems(), Indexes: indexes}
	if req.GetManifest() == "" || len(indexes) == 0 {
		return map[uint32]string{}, nil
	}
	reply, err := call(ctx, c, bus.Items, req, &pb.ItemsReply{})
	items := map[uint32]string{}
	for at, item := range reply.GetItems()[:min(len(indexes), len(reply.GetItems()))] {
		items[indexes[at]] = item
	}
	return items, err
}

// AddItems fills in the items of the results and placements that Show has listed.
func (c *Client) AddItems(ctx context.Context, work *pb.WorkDetail) error {
	var indexes []uint32
	for _, r := range work.GetResults() {
		indexes = append(indexes, r.GetIndex())
	}
	for _, p := range work.GetPlacements() {
		indexes = append(indexes, p.GetIndex())
	}
	items, err := c.Items(ctx, work, indexes)
	for _, r := range work.GetResults() {
		r.Item = items[r.GetIndex()]
	}
	for _, p := range work.GetPlacements() {
		p.Item = items[p.GetIndex()]
	}
	return err
}
