//go:build linux

package workdir

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// In most groups only rank 0 writes the checkpoint, and all read it. So what rank 0 has made is stored when it stops,
// and laid into the other ranks' directories before they start, except where they have written that name themselves.

const maxMirroredBytes = 64 << 20

// mirrored lists the files that came from rank 0. It is kept among them, so that it travels and is snapshotted with
// them.
func mirrored(d *Dir) *pb.Manifest {
	laid := &pb.Manifest{}
	if raw, err := ReadAtMost(d.Work, definition.MirroredFile, maxMirroredBytes); err != nil ||
		proto.Unmarshal(raw, laid) != nil {
		return nil
	}
	return laid
}

// Output returns what a subtask has made or changed that some patterns name, or nil. No patterns name everything. What
// came from rank 0 is not its own.
func (d *Dir) Output(ctx context.Context, j Job, now *pb.Manifest, patterns []string) (*pb.Manifest, error) {
	if len(now.GetEntries()) <= 1 {
		return nil, nil
	}
	var changed map[string]*pb.Entry
	record := mirrored(d)
	laid := content.Files(record)
	if len(laid) > 0 {
		changed = content.Files(content.Changes(record, now, func(name string) bool { return laid[name] != nil }))
	}
	base, err := d.Member.Base(ctx, j)
	return content.Changes(base, now, func(name string) bool {
		return definition.IsOutput(nil, name) && definition.IsOutput(patterns, name) &&
			(laid[name] == nil || changed[name] != nil)
	}), err
}

// TakeCheckpoint gives a rank the files of rank 0. It does nothing for other work.
func (d *Dir) TakeCheckpoint(ctx context.Context, j Job) (err error) {
	m, meet := d.Member, j.Order.GetRendezvous()
	// With no checkpoint, rank 0 starts afresh, and what came from it earlier has to go.
	if !j.FollowsRankZero() || meet.GetCheckpoint() == "" && len(mirrored(d).GetEntries()) == 0 {
		return nil
	}
	defer func() { err = failed("could not be given rank 0's files", err) }()
	d.Say("is fetching rank 0's files from the store")
	base, errBase := m.Base(ctx, j)
	changes, errChanges := m.lastTry(ctx, j, meet.GetCheckpoint(), meet.CheckpointFrom, base)
	working, errScan := d.Scan(ctx, j, content.ScanOptions{})
	if err := errors.Join(errChanges, errBase, errScan); err != nil {
		return err
	}
	before := mirrored(d)
	want, laid := content.Mirror(working.Manifest, base, before, changes)
	// A file that is half laid in when this is broken off must not pass for the rank's own.
	pending := &pb.Manifest{Entries: before.GetEntries()}
	for name := range content.Files(laid) {
		pending.Entries = append(pending.Entries, &pb.Entry{Path: []byte(name)})
	}
	source := granted{m.Store(j, j.Shipped(), 0), []grants{grants{}.add(meet.GetCheckpoint(), changes)}}
	for _, step := range []struct {
		files, record *pb.Manifest
	}{{working.Manifest, pending}, {want, pending}, {want, laid}} {
		raw, errRaw := proto.Marshal(step.record)
		record, read, errRecord := content.WrapAs(definition.MirroredFile, raw)
		if err := cmp.Or(errRaw, errRecord); err != nil {
			return err
		}
		files := Files{Manifest: content.Over(step.files, record, time.Now().UnixNano()), From: source, Local: read}
		if _, err := d.Materialize(ctx, j, files); err != nil {
			return err
		}
		if err := d.Tree.Flush(); err != nil {
			return err
		}
	}
	return nil
}
