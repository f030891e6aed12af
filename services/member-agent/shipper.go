//go:build linux

package agent

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/keeper"
)

// Output shares the beats' connection, which keeps it in order with them, so only this much of a run's goes at a time.
const (
	shipAtOnce    = 512 << 10
	shipEvery     = 25 * time.Millisecond
	confirmWithin = 2 * time.Second
	awaitAtMost   = time.Minute
	finishWithin  = 3 * time.Second
)

// shipper sends the keeper's spooled output to the bus, and lets the keeper forget runs that are done with.
// The stream acknowledges nothing, so output counts as sent once the stream has sent its headers back.
// What is sent twice, readers drop by its offset.
type shipper struct {
	agent *agent
	// hurry cuts short the pause in which output gathers.
	wake, hurry wake.Signal

	mu       sync.Mutex
	progress map[string]*shipment
	heard    wake.Signal
}

type shipment struct {
	cursor    keeper.Cursor
	confirmed uint64
	directory string
	// awaited are the offsets of the pieces that have been published since stored, which they follow in order.
	awaited []uint64
	// id is the run's name in headers, and stored the end of its last piece that the stream has told of.
	id     string
	stored uint64
}

func (sh *shipment) rewind() {
	sh.cursor, sh.stored, sh.awaited = keeper.Cursor{Offset: sh.confirmed}, sh.confirmed, nil
}

func newShipper(a *agent) *shipper {
	return &shipper{agent: a, wake: wake.New(), hurry: wake.New(), heard: wake.New(), progress: map[string]*shipment{}}
}

func (s *shipper) run(ctx context.Context) {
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

// await returns once all that a worker's runs have printed is stored. It gives up on a bus that is in reach and takes nothing.
func (s *shipper) await(ctx context.Context, w *worker) {
	for least, since := uint64(math.MaxUint64), time.Now(); time.Since(since) < awaitAtMost; {
		var left uint64
		for _, run := range w.runs() {
			left += s.unsent(run)
		}
		if left == 0 {
			return
		}
		if left < least || !s.agent.control.IsConnected() {
			least, since = left, time.Now()
		}
		s.wake.Raise()
		if s.hurry.Raise(); !w.await(ctx, lookEvery) {
			return
		}
	}
}

func (s *shipper) unsent(run *pb.Run) uint64 {
	if run.GetOutputBytes() == 0 {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return run.GetOutputBytes() - min(run.GetOutputBytes(), s.shipment(run.GetLaunch().GetKey()).confirmed)
}

// finish sends what is left, as far as that goes quickly. The rest waits on disk for the next agent.
func (s *shipper) finish() {
	for deadline := time.Now().Add(finishWithin); s.agent.control.IsConnected() && s.round() && time.Now().Before(deadline); {
		continue
	}
}

// shipment must be called with the lock held.
func (s *shipper) shipment(key string) *shipment {
	if s.progress[key] == nil {
		offset := keeper.Sent(keeper.RunDir(s.agent.keeper.Dir, key))
		s.progress[key] = &shipment{cursor: keeper.Cursor{Offset: offset}, confirmed: offset, stored: offset}
	}
	return s.progress[key]
}

func (s *shipper) shipEnded() {
	s.ship(func(run *pb.Run) bool { return run.GetEnded() && run.GetOutputBytes() > 0 })
}

// ship publishes some output of each run that passes, and returns the offsets reached beyond those confirmed.
func (s *shipper) ship(keep func(*pb.Run) bool) map[string]uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	runs, _ := s.agent.keeper.Runs(keep)
	slices.SortFunc(runs, func(a, b *pb.Run) int { return cmp.Compare(a.GetStartedAt(), b.GetStartedAt()) })
	reached := map[string]uint64{}
	for _, run := range runs {
		if run.GetOutputBytes() == 0 {
			continue
		}
		key := run.GetLaunch().GetKey()
		sh := s.shipment(key)
		if sh.cursor.Offset < run.GetOutputBytes() && s.agent.control.IsConnected() {
			s.publish(run, sh)
		}
		if sh.confirmed < max(sh.cursor.Offset, run.GetOutputBytes()) {
			reached[key] = sh.cursor.Offset
		}
	}
	return reached
}

func (s *shipper) publish(run *pb.Run, sh *shipment) {
	launch := run.GetLaunch()
	pieces := sh.cursor.Read(keeper.RunDir(s.agent.keeper.Dir, launch.GetKey()), shipAtOnce)
	if sh.directory = launch.GetDirectory(); run.GetOutputBytes() > sh.cursor.Offset+shipAtOnce {
		s.hurry.Raise()
	}
	if sh.id = fmt.Sprintf("%x", run.GetTag()&0xffffffffffff); len(pieces) == 0 {
		// The disk did not take it.
		if sh.stored >= sh.cursor.Offset {
			sh.stored = run.GetOutputBytes()
		}
		sh.cursor.Offset = run.GetOutputBytes()
	}
	for _, piece := range pieces {
		err := s.agent.control.PublishMsg(&nats.Msg{Subject: launch.GetLogSubject(), Data: piece.Data, Header: nats.Header{
			bus.LogStreamHeader: {fleet.Word(piece.Stream)}, bus.LogAttemptHeader: {fmt.Sprint(launch.GetAttempt())},
			bus.LogStepHeader: {fmt.Sprint(launch.GetStep())}, bus.LogRunHeader: {sh.id}, bus.LogOffsetHeader: {fmt.Sprint(piece.Offset)},
		}})
		if err != nil {
			sh.rewind()
			return
		}
		sh.awaited = append(sh.awaited, piece.Offset)
	}
}

func (s *shipper) noteStored(msg *nats.Msg) {
	offset, _ := strconv.ParseUint(msg.Header.Get(bus.LogOffsetHeader), 10, 64) // Both are our own or the server's.
	size, _ := strconv.ParseUint(msg.Header.Get(nats.MsgSize), 10, 64)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, sh := range s.progress {
		if sh.id == msg.Header.Get(bus.LogRunHeader) && len(sh.awaited) > 0 && sh.awaited[0] == offset {
			sh.stored, sh.awaited = max(sh.stored, offset+size), sh.awaited[1:]
		}
	}
	s.heard.Raise()
}

// awaitStored reports whether the stream took everything. It takes nothing while the bus's servers choose a leader for it.
func (s *shipper) awaitStored(reached map[string]uint64) bool {
	for limit := time.After(confirmWithin); s.agent.control.IsConnected(); {
		all := true
		s.mu.Lock()
		for key, offset := range reached {
			all = all && s.shipment(key).stored >= offset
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
func (s *shipper) round() bool {
	reached := s.ship(func(*pb.Run) bool { return true })
	arrived := len(reached) > 0 && s.awaitStored(reached)
	var confirmed []string
	s.mu.Lock()
	for key, offset := range reached {
		if sh := s.shipment(key); arrived {
			sh.confirmed = offset
			keeper.RecordSent(keeper.RunDir(s.agent.keeper.Dir, key), offset)
			confirmed = append(confirmed, sh.directory)
		} else {
			sh.rewind()
		}
	}
	s.mu.Unlock()
	for _, directory := range confirmed {
		if w := s.agent.worker(directory); w != nil {
			w.wake.Raise()
		}
	}
	if len(reached) == 0 || arrived {
		s.forgetDone()
	}
	return len(reached) > 0
}

func (s *shipper) forgetDone() {
	if s.agent.appliedMark() == nil {
		return
	}
	runs, _ := s.agent.keeper.Runs((*pb.Run).GetEnded)
	var keys []string
	var done []*pb.Run
	for _, run := range runs {
		if !s.agent.worker(run.GetLaunch().GetDirectory()).needs(run) && s.unsent(run) == 0 {
			keys, done = append(keys, run.GetLaunch().GetKey()), append(done, run)
		}
	}
	if len(keys) == 0 || s.agent.keeper.Forget(keys...) != nil {
		return
	}
	for _, guest := range s.agent.stays(done) {
		s.agent.desk.Record(guest)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range keys {
		delete(s.progress, key)
	}
}
