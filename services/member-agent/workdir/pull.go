//go:build linux

package workdir

import (
	"math"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"

	"cmp"
	"context"
	"errors"
	"path"

	"golang.org/x/sync/errgroup"
)

const (
	// LittleLeft ends the rounds of a copy that is made while its guest runs. So does a round that is no smaller than
	// the last, or is the last allowed.
	LittleLeft  = 1 << 20
	maxRounds   = 8
	maxRescans  = 3
	followEvery = 100 * time.Millisecond
)

// source is the member that a move comes from, for one part of its directory.
func (m *Member) source(j Job, part string) remote.Client {
	from := j.Order.GetDirectory().GetFromHolder()
	return m.Holder(j, from.GetMember(), path.Join(from.GetDirectory(), part))
}

// pull makes the guest's files or its dump match the source's, as that is now. It starts over if chunks have gone,
// since a source whose agent restarts forgets the scan that it gave us.
func (d *Dir) pull(ctx context.Context, j Job, part, spanName string, final bool) (fetched content.Fetched, err error) {
	ctx, end := d.Member.Trace(ctx, j, spanName)
	defer func() { end(err, tracing.Bytes("bytes", fetched.Bytes)) }()
	source := d.Member.source(j, part)
	what, failure, materialize := "directory", "could not be copied from ", d.Materialize
	if part == dumpPart {
		what, failure, materialize = "process", "could not be given its process by ", d.materializeDump
	}
	d.Say("is copying its %s from %s", what, source.Holder)
	for range maxRescans {
		files := Files{From: source, Rough: !final}
		if files.Manifest, err = source.Scan(ctx, final); err == nil {
			fetched, err = materialize(ctx, j, files)
		}
		if !errors.Is(err, content.ErrGone) {
			break
		}
	}
	return fetched, failed(failure+source.Holder, err)
}

// CopyAhead pulls in rounds while the guest still runs at the source. Each round is flushed, and a further one catches
// up with what was written meanwhile, so that little is left for the gap. fits is asked first, about the dump if there
// is one, so that a process which could not be restored here is not stopped for nothing.
func (d *Dir) CopyAhead(ctx context.Context, j Job, fits func() error) error {
	if err := d.pullDump(ctx, j, "copy the process ahead", false); err != nil {
		return err
	}
	if err := fits(); err != nil {
		return err
	}
	for round, last := 1, uint64(math.MaxUint64); ; round++ {
		fetched, err := d.pull(ctx, j, filesPart, "copy ahead", false)
		if err == nil {
			err = failed("could not be written to disk", d.Tree.Flush())
		}
		left := fetched.Bytes + fetched.MissedBytes
		if err != nil || left < LittleLeft || left >= last || round == maxRounds {
			return err
		}
		last = left
	}
}

// pullRest is the last round, from a source whose guest has stopped.
func (d *Dir) pullRest(ctx context.Context, j Job) error {
	var dump errgroup.Group
	dump.Go(func() error { return d.pullDump(ctx, j, "copy the rest of the process", true) })
	_, err := d.pull(ctx, j, filesPart, "copy the rest", true)
	return cmp.Or(dump.Wait(), err)
}

// pullDump leaves an empty dump if the source has no process.
func (d *Dir) pullDump(ctx context.Context, j Job, spanName string, final bool) error {
	// An order to stop comes with no spec, and such work may have a dump too.
	if j.Order.GetNoDump() || !fleet.MobilityOf(j.Spec).Live && (j.Spec != nil || !d.Member.Restores()) {
		return nil
	}
	_, err := d.pull(ctx, j, dumpPart, spanName, final)
	if err == nil {
		d.early.Close()
		d.early = nil
	}
	return err
}

func (d *Dir) materializeDump(ctx context.Context, j Job, files Files) (fetched content.Fetched, err error) {
	if files.Manifest, err = criu.Plain(files.Manifest); err == nil {
		err = errors.Join(d.Dump.Make(), d.Dump.Outdate())
	}
	if files.Local = d.early.Read; err == nil {
		fetched, err = d.fill(ctx, j, d.Dump.Tree, files, nil)
	}
	if err != nil || files.Rough {
		return fetched, err
	}
	return fetched, d.Dump.MarkCurrent()
}

// FollowDump fetches what is new in the source's last dump while that is still being written, until ctx ends. The
// chunks are kept aside: the first dump may yet supply others, from places that these would overwrite. Whatever it
// misses is left for the last round.
func (d *Dir) FollowDump(ctx context.Context, j Job) {
	traced, end := d.Member.Trace(ctx, j, "copy the process as it is dumped")
	source, before := d.Member.source(j, dumpingPart), d.Received()
	defer func() { end(nil, tracing.Bytes("bytes", d.Received()-before)) }()
	has := func(hash content.Hash) bool { return d.Dump.Tree.Has(hash) || d.early.Has(hash) }
	for bus.Pause(ctx, followEvery) {
		manifest, err := source.Scan(traced, false)
		chunks := content.Except(content.Chunks(manifest), has)
		// Each will be on the disk twice for a moment.
		if err = cmp.Or(err, d.Member.Disk.Room(2*content.Size(chunks))); err == nil && d.early == nil {
			d.early, err = content.NewScratch(d.Path)
		}
		if err == nil {
			_ = d.early.Fill(traced, source, chunks) // The last round meets any fault that lasts.
			got := content.Size(chunks) - content.Size(content.Except(chunks, has))
			d.received.Add(got)
			d.ticks.Add(got)
		}
	}
}
