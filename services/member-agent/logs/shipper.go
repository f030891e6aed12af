//go:build linux

// Package logs sends what guests print to the bus, from where the supervisor has spooled it.
package logs

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// Output shares the beats' connection, so only this much of a run's goes at a time.
const (
	shipAtOnce    = 512 << 10
	shipEvery     = 25 * time.Millisecond
	confirmWithin = 2 * time.Second
	awaitAtMost   = time.Minute
	finishWithin  = 3 * time.Second
)

// Config ties a Shipper to its agent.
type Config struct {
	Conn       *nats.Conn
	Supervisor *supervisor.Client
	// Needs reports whether the record of a run that has ended is still of use. Forgotten is told of those that go.
	Needs     func(*pb.Run) bool
	Forgotten func([]*pb.Run)
}

// Shipper sends output, and lets the supervisor forget runs that are done with.
// The stream acknowledges nothing, so output counts as sent once the stream has sent its headers back.
// What is sent twice, readers drop by its offset.
type Shipper struct {
	Config
	// hurry cuts short the pause in which output gathers.
	wake, hurry, heard wake.Signal

	mu sync.Mutex
	// progress is by runID. A key would not do, since a setup or a restore that is tried again has the same one.
	progress map[string]*shipment
	// advanced is closed and replaced whenever more has been stored.
	advanced chan struct{}
}

// New returns a Shipper, which does nothing until Run.
func New(cfg Config) *Shipper {
	return &Shipper{
		Config: cfg, wake: wake.New(), hurry: wake.New(), heard: wake.New(),
		progress: map[string]*shipment{}, advanced: make(chan struct{}),
	}
}

// Wake says that there may be something to send or to forget.
func (s *Shipper) Wake() { s.wake.Raise() }

type shipment struct {
	spool     string
	cursor    supervisor.Cursor
	confirmed uint64
	// awaited are the offsets of the pieces that have been published since stored, which they follow in order.
	awaited []uint64
	// stored is the end of the last piece that the stream has told of.
	stored uint64
}

// runID is a run's name in headers. One in a journal of format 1 keeps the name that its output began under.
func runID(run *pb.Run) string {
	return cmp.Or(run.GetLaunch().GetId(), strconv.FormatUint(run.GetTag()&0xffffffffffff, 16))
}

func printed(run *pb.Run) bool { return run.GetOutputBytes() > 0 }

func (sh *shipment) rewind() {
	sh.cursor, sh.stored, sh.awaited = supervisor.Cursor{Offset: sh.confirmed}, sh.confirmed, nil
}

// Run sends until ctx ends.
func (s *Shipper) Run(ctx context.Context) {
	for {
		if !s.round() {
			select {
			case <-s.wake:
			case <-ctx.Done():
			}
		}
		select {
		case <-time.After(shipEvery):
		case <-s.hurry:
		case <-ctx.Done():
			return
		}
	}
}

// Await returns once all that a directory's runs have printed is stored. It gives up on a bus that is in reach and
// takes nothing.
func (s *Shipper) Await(ctx context.Context, directory string) {
	for least, since := uint64(math.MaxUint64), time.Now(); time.Since(since) < awaitAtMost; {
		s.mu.Lock()
		advanced := s.advanced
		s.mu.Unlock()
		var left uint64
		runs, _ := s.Supervisor.RunsOf(directory, "")
		for _, run := range runs {
			left += s.unsent(run)
		}
		if left == 0 {
			return
		}
		if left < least || !s.Conn.IsConnected() {
			least, since = left, time.Now()
		}
		s.wake.Raise()
		s.hurry.Raise()
		select {
		case <-advanced:
		case <-time.After(time.Second):
		case <-ctx.Done():
			return
		}
	}
}

func (s *Shipper) unsent(run *pb.Run) uint64 {
	if !printed(run) {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return run.GetOutputBytes() - min(run.GetOutputBytes(), s.shipment(run).confirmed)
}

// Finish sends what is left, as far as that goes quickly. The rest waits on disk for the next agent.
func (s *Shipper) Finish() {
	for deadline := time.Now().Add(finishWithin); s.Conn.IsConnected() && s.round() && time.Now().Before(deadline); {
		continue
	}
}

// shipment must be called with the lock held.
func (s *Shipper) shipment(run *pb.Run) *shipment {
	id := runID(run)
	if s.progress[id] == nil {
		spool := supervisor.RunDir(s.Supervisor.Dir, reconcile.KeyOf(run))
		sh := &shipment{spool: spool, confirmed: supervisor.Sent(spool)}
		sh.rewind()
		s.progress[id] = sh
	}
	return s.progress[id]
}

// ship publishes some output of each run, and returns the offsets reached beyond those confirmed.
func (s *Shipper) ship() map[*shipment]uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	runs, _ := s.Supervisor.Runs(printed)
	slices.SortFunc(runs, func(a, b *pb.Run) int { return cmp.Compare(a.GetStartedAt(), b.GetStartedAt()) })
	reached := map[*shipment]uint64{}
	for _, run := range runs {
		sh := s.shipment(run)
		if sh.cursor.Offset < run.GetOutputBytes() && s.Conn.IsConnected() {
			s.publish(run, sh)
		}
		if sh.confirmed < max(sh.cursor.Offset, run.GetOutputBytes()) {
			reached[sh] = sh.cursor.Offset
		}
	}
	return reached
}

func (s *Shipper) publish(run *pb.Run, sh *shipment) {
	launch := run.GetLaunch()
	pieces := sh.cursor.Read(sh.spool, shipAtOnce)
	if run.GetOutputBytes() > sh.cursor.Offset+shipAtOnce {
		s.hurry.Raise()
	}
	if len(pieces) == 0 {
		// The disk did not take it.
		if sh.stored >= sh.cursor.Offset {
			sh.stored = run.GetOutputBytes()
		}
		sh.cursor.Offset = run.GetOutputBytes()
	}
	for _, piece := range pieces {
		err := s.Conn.PublishMsg(&nats.Msg{Subject: launch.GetLogSubject(), Data: piece.Data, Header: nats.Header{
			bus.LogStreamHeader: {fleet.Word(piece.Stream)}, bus.LogAttemptHeader: {fmt.Sprint(launch.GetAttempt())},
			bus.LogStepHeader: {fmt.Sprint(launch.GetStep())}, bus.LogRunHeader: {runID(run)},
			bus.LogOffsetHeader: {fmt.Sprint(piece.Offset)},
		}})
		if err != nil {
			sh.rewind()
			return
		}
		sh.awaited = append(sh.awaited, piece.Offset)
	}
}

// NoteStored takes the headers that the stream sends back.
func (s *Shipper) NoteStored(msg *nats.Msg) {
	offset, _ := strconv.ParseUint(msg.Header.Get(bus.LogOffsetHeader), 10, 64) // Both are our own or the server's.
	size, _ := strconv.ParseUint(msg.Header.Get(nats.MsgSize), 10, 64)
	s.mu.Lock()
	defer s.mu.Unlock()
	if sh := s.progress[msg.Header.Get(bus.LogRunHeader)]; sh != nil && len(sh.awaited) > 0 && sh.awaited[0] == offset {
		sh.stored, sh.awaited = max(sh.stored, offset+size), sh.awaited[1:]
	}
	s.heard.Raise()
}

// awaitStored reports whether the stream took everything.
// It takes nothing while the bus's servers choose a leader for it.
func (s *Shipper) awaitStored(reached map[*shipment]uint64) bool {
	for limit := time.After(confirmWithin); s.Conn.IsConnected(); {
		all := true
		s.mu.Lock()
		for sh, offset := range reached {
			all = all && sh.stored >= offset
		}
		s.mu.Unlock()
		if all {
			return true
		}
		select {
		case <-s.heard:
		case <-limit:
			return false
		}
	}
	return false
}

// round reports whether there is more to do.
func (s *Shipper) round() bool {
	reached := s.ship()
	arrived := len(reached) > 0 && s.awaitStored(reached)
	s.mu.Lock()
	for sh, offset := range reached {
		if arrived {
			sh.confirmed = offset
			supervisor.RecordSent(sh.spool, offset)
		} else {
			sh.rewind()
		}
	}
	if arrived {
		close(s.advanced)
		s.advanced = make(chan struct{})
	}
	s.mu.Unlock()
	s.forgetDone()
	s.dropForgotten()
	return len(reached) > 0
}

func (s *Shipper) forgetDone() {
	runs, _ := s.Supervisor.Runs((*pb.Run).GetEnded)
	done := slices.DeleteFunc(runs, func(run *pb.Run) bool { return s.Needs(run) || s.unsent(run) > 0 })
	var keys []string
	for _, run := range done {
		keys = append(keys, reconcile.KeyOf(run))
	}
	if len(keys) > 0 && s.Supervisor.Forget(keys...) == nil {
		s.Forgotten(done)
	}
}

// dropForgotten also covers the runs that a reconciler has had the supervisor forget.
func (s *Shipper) dropForgotten() {
	s.mu.Lock()
	defer s.mu.Unlock()
	runs, _ := s.Supervisor.Runs(printed)
	known := fleet.Set{}
	for _, run := range runs {
		known.Add(runID(run))
	}
	maps.DeleteFunc(s.progress, func(id string, _ *shipment) bool { return !known.Has(id) })
}
