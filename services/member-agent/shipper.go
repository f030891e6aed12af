//go:build linux

package agent

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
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
	finishWithin  = 3 * time.Second
)

// shipper sends the keeper's spooled output to the bus, and lets the keeper forget runs that are done with.
// The stream acknowledges nothing, so output counts as sent once the stream has sent its headers back.
// What is sent twice, readers drop by its offset.
type shipper struct {
	agent *agent
	wake  wake.Signal

	mu       sync.Mutex
	progress map[string]*shipment
	heard    wake.Signal
}

type shipment struct {
	cursor    keeper.Cursor
	confirmed uint64
	// id is the run's name in headers, and stored the end of its last piece that the stream has told of.
	id     string
	stored uint64
}

func newShipper(a *agent) *shipper {
	return &shipper{agent: a, wake: wake.New(), heard: wake.New(), progress: map[string]*shipment{}}
}

func (s *shipper) run(ctx context.Context) {
	for {
		if !s.round() {
			select {
			case <-s.wake:
			case <-ctx.Done():
			}
		}
		if !bus.Pause(ctx, shipEvery) {
			return
		}
	}
}

// finish sends what is left, as far as that goes quickly. The rest waits on disk for the next agent.
func (s *shipper) finish() {
	for deadline := time.Now().Add(finishWithin); s.agent.control.IsConnected() && s.round() && time.Now().Before(deadline); {
		continue
	}
}

func (s *shipper) sentFile(key string) string {
	return filepath.Join(keeper.RunDir(s.agent.keeper.Dir, key), "sent")
}

// shipment must be called with the lock held.
func (s *shipper) shipment(key string) *shipment {
	if s.progress[key] == nil {
		text, _ := os.ReadFile(s.sentFile(key)) // Without it, everything is sent again.
		offset, _ := strconv.ParseUint(string(text), 10, 64)
		s.progress[key] = &shipment{cursor: keeper.Cursor{Offset: offset}, confirmed: offset, stored: offset}
	}
	return s.progress[key]
}

func (s *shipper) shipEnded() { s.ship((*pb.Run).GetEnded) }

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
			bus.LogRunHeader: {sh.id}, bus.LogOffsetHeader: {fmt.Sprint(piece.Offset)},
		}})
		if err != nil {
			sh.cursor = keeper.Cursor{Offset: sh.confirmed}
			return
		}
	}
}

func (s *shipper) noteStored(msg *nats.Msg) {
	offset, _ := strconv.ParseUint(msg.Header.Get(bus.LogOffsetHeader), 10, 64) // Both are our own or the server's.
	size, _ := strconv.ParseUint(msg.Header.Get(nats.MsgSize), 10, 64)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, sh := range s.progress {
		if sh.id == msg.Header.Get(bus.LogRunHeader) {
			sh.stored = max(sh.stored, offset+size)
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
	s.mu.Lock()
	for key, offset := range reached {
		if sh := s.shipment(key); arrived {
			sh.confirmed = offset
			s.recordSent(key, offset)
		} else {
			sh.cursor, sh.stored = keeper.Cursor{Offset: sh.confirmed}, sh.confirmed
		}
	}
	s.mu.Unlock()
	if len(reached) == 0 || arrived {
		s.forgetDone()
	}
	return len(reached) > 0
}

// recordSent writes in place, as offsets only grow longer: truncating a file makes ext4 flush it. A failure only has output sent again.
func (s *shipper) recordSent(key string, offset uint64) {
	if f, err := os.OpenFile(s.sentFile(key), os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
		_, _ = fmt.Fprint(f, offset)
		_ = f.Close()
	}
}

func (s *shipper) forgetDone() {
	if s.agent.appliedMark() == nil {
		return
	}
	runs, _ := s.agent.keeper.Runs((*pb.Run).GetEnded)
	for _, run := range runs {
		if s.agent.worker(run.GetLaunch().GetDirectory()).needs(run) {
			continue
		}
		key := run.GetLaunch().GetKey()
		s.mu.Lock()
		sent := s.shipment(key).confirmed >= run.GetOutputBytes()
		s.mu.Unlock()
		if sent && s.agent.keeper.Forget(key) == nil {
			s.mu.Lock()
			delete(s.progress, key)
			s.mu.Unlock()
		}
	}
}
