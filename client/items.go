package client

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/spec"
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

// ReadItems reads a file with a line for each subtask of a step. Lines lose the white space at their ends.
func ReadItems(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, definition.MaxItemsBytes+1))
	if err != nil {
		return "", err
	}
	text := string(data)
	if len(data) <= definition.MaxItemsBytes {
		text, err = spec.Text(data)
		text = trimLines(text)
	}
	if err == nil {
		_, err = definition.ParseItems([]byte(text))
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return text, nil
}

// trimLines leaves the last tabs of a line that has others, since they stand for empty columns.
func trimLines(text string) string {
	var trimmed strings.Builder
	for line := range strings.Lines(text) {
		body, ended := strings.CutSuffix(line, "\n")
		if short := strings.TrimRightFunc(body, unicode.IsSpace); strings.Contains(short, "\t") {
			trimmed.WriteString(strings.TrimRight(body, " \u00a0"))
		} else {
			trimmed.WriteString(short)
		}
		if ended {
			trimmed.WriteByte('\n')
		}
	}
	return trimmed.String()
}

// StoreItems stores a list for a step's Each. Every line that is not blank becomes a subtask.
func (c *Client) StoreItems(ctx context.Context, text string) (*pb.Items, error) {
	return c.storeItems(ctx, c.keyspace, text, false)
}

func (c *Client) storeItems(ctx context.Context, keyspace, text string, dryRun bool) (*pb.Items, error) {
	lines, err := definition.ParseItems([]byte(text))
	if err != nil || len(lines) == 0 {
		return &pb.Items{}, err
	}
	manifest, read, err := content.Wrap([]byte(text))
	if err != nil {
		return nil, err
	}
	if dryRun {
		encoded, err := content.Encode(manifest)
		return &pb.Items{Manifest: encoded.ID, Count: uint32(len(lines))}, err
	}
	id, err := c.store(ctx, keyspace, manifest, read, func(uint64) {})
	return &pb.Items{Manifest: id, Count: uint32(len(lines))}, err
}
