//go:build linux

package owner

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxStays  = 2000
	maxStates = 8
	maxHeld   = 200
	// A run begins a stay of its own if its work has been away for longer than maxGap.
	maxGap = time.Hour
)

type work struct{ user, keyspace, name string }

func workOf(s *pb.Stay) work { return work{s.GetUser(), s.GetKeyspace(), s.GetName()} }

// history is the history of who has run here.
type history struct {
	file string
	log  *slog.Logger

	saving sync.Mutex
	failed bool

	mu              sync.Mutex
	stays           []*pb.Stay
	latest          map[work]*pb.Stay
	held            []*pb.HeldProcess
	unsaved, closed bool
}

func openHistory(dir string, log *slog.Logger) (*history, error) {
	b, stored := &history{file: filepath.Join(dir, "guests.pb"), log: log}, &pb.GuestBook{}
	data, err := os.ReadFile(b.file)
	if err == nil {
		err = proto.Unmarshal(data, stored)
	}
	switch {
	case err == nil && stored.GetFormat() > home.Format:
		return nil, fmt.Errorf("%s has format %d and this release reads %d; upgrade sublet",
			b.file, stored.GetFormat(), home.Format)
	case err == nil:
		b.stays, b.held = stored.GetStays(), stored.GetHeld()
	case !errors.Is(err, fs.ErrNotExist):
		log.Warn("setting aside a damaged record",
			"file", b.file, "error", errors.Join(err, os.Rename(b.file, b.file+".damaged")))
	}
	b.index()
	return b, nil
}

func (b *history) index() {
	b.latest = map[work]*pb.Stay{}
	for _, stay := range b.stays {
		b.latest[workOf(stay)] = stay
	}
}

func clipped(text string) string { return fmt.Sprintf("%.100s", strings.ToValidUTF8(text, "?")) }

func newStay(g Guest) *pb.Stay {
	return &pb.Stay{User: clipped(g.User), Keyspace: clipped(g.Keyspace), Name: clipped(g.Name), Index: &g.Index}
}

// fold counts a run, as far as its Ended, into a stay.
func fold(s *pb.Stay, g Guest) {
	g.Started = cmp.Or(g.Started, g.Ended)
	if s.GetRuns() == 0 || g.Started.Before(s.GetStarted().AsTime()) {
		s.Started = timestamppb.New(g.Started)
	}
	if s.GetIndex() != g.Index {
		s.Index = nil
	}
	state := clipped(g.State)
	if s.States == nil {
		s.States = map[string]uint32{}
	} else if s.States[state] == 0 && len(s.States) >= maxStates {
		state = "other"
	}
	s.States[state]++
	s.Runs++
	if s.Command = clipped(g.Command); g.Use != nil {
		s.Use = &pb.StayUse{
			Cores: s.GetUse().GetCores() + g.Use.GetCores(), MemoryBytes: s.GetUse().GetMemoryBytes() + g.Use.GetMemoryBytes(),
			Gpus:           s.GetUse().GetGpus() + g.Use.GetGpus(),
			GpuMemoryBytes: s.GetUse().GetGpuMemoryBytes() + g.Use.GetGpuMemoryBytes(),
		}
	}
	s.Gpus, s.LastRun = union(s.GetGpus(), converted[uint32](g.Cards)), clipped(g.Run)
	s.Time = durationpb.New(s.GetTime().AsDuration() + max(g.Ended.Sub(g.Started), 0))
}

// continues keeps a stay to the runs that ended on one day, so that --since can cut a long sweep short.
func continues(s *pb.Stay, g Guest) bool {
	ended := s.GetEnded().AsTime()
	return s != nil && g.Started.Sub(ended) <= maxGap &&
		ended.Local().Format(time.DateOnly) == g.Ended.Local().Format(time.DateOnly)
}

func (b *history) add(g Guest) {
	g.Ended = cmp.Or(g.Ended, time.Now())
	stay := newStay(g)
	b.mu.Lock()
	if last := b.latest[workOf(stay)]; continues(last, g) {
		stay = last
	} else {
		b.stays, b.latest[workOf(stay)] = append(b.stays, stay), stay
	}
	// An agent that has restarted may tell of a run's end again.
	if g.Run == "" || stay.GetLastRun() != clipped(g.Run) {
		fold(stay, g)
	}
	if stay.GetEnded() == nil || g.Ended.After(stay.GetEnded().AsTime()) {
		stay.Ended = timestamppb.New(g.Ended)
	}
	if len(b.stays) > maxStays {
		b.trim()
	}
	b.unsaved = true
	closed := b.closed
	b.mu.Unlock()
	if closed {
		b.save()
	}
}

// trim drops a tenth of the stays: the oldest of whoever has most, so that one user's flood leaves the others'
// history alone.
func (b *history) trim() {
	slices.SortStableFunc(b.stays, byEnd)
	rank, seen := map[*pb.Stay]int{}, map[string]int{}
	for _, stay := range slices.Backward(b.stays) {
		seen[stay.GetUser()]++
		rank[stay] = seen[stay.GetUser()]
	}
	slices.SortStableFunc(b.stays, func(x, y *pb.Stay) int { return rank[y] - rank[x] })
	b.stays = slices.Delete(b.stays, 0, len(b.stays)-maxStays*9/10)
	slices.SortStableFunc(b.stays, byEnd)
	b.index()
}

func byEnd(x, y *pb.Stay) int { return x.GetEnded().AsTime().Compare(y.GetEnded().AsTime()) }

func (b *history) since(t time.Time) (stays []*pb.Stay) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, stay := range b.stays {
		if !stay.GetEnded().AsTime().Before(t) {
			stays = append(stays, proto.CloneOf(stay))
		}
	}
	slices.SortStableFunc(stays, byEnd)
	return stays
}

// addHeld saves at once, since it is rare, and may be the last thing that an agent does.
func (b *history) addHeld(p *pb.HeldProcess) {
	b.mu.Lock()
	b.held, b.unsaved = append(b.held[max(0, len(b.held)+1-maxHeld):], p), true
	b.mu.Unlock()
	b.save()
}

func (b *history) heldSince(t time.Time) []*pb.HeldProcess {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.held),
		func(p *pb.HeldProcess) bool { return p.GetStarted().AsTime().Before(t) })
}

// staysOf sums up the guests that are here now.
func staysOf(present []Guest, now time.Time) (stays []*pb.Stay) {
	known := map[work]*pb.Stay{}
	for _, g := range present {
		stay := newStay(g)
		if known[workOf(stay)] == nil {
			stays, known[workOf(stay)] = append(stays, stay), stay
		}
		if g.Ended.IsZero() {
			g.Ended = now
		}
		fold(known[workOf(stay)], g)
	}
	slices.SortFunc(stays, func(x, y *pb.Stay) int { return x.GetStarted().AsTime().Compare(y.GetStarted().AsTime()) })
	return stays
}

func (b *history) save() {
	b.saving.Lock()
	defer b.saving.Unlock()
	b.mu.Lock()
	if !b.unsaved && !b.failed {
		b.mu.Unlock()
		return
	}
	data, err := proto.Marshal(&pb.GuestBook{Format: home.Format, Stays: b.stays, Held: b.held})
	b.unsaved = false
	b.mu.Unlock()
	if err == nil {
		err = home.WriteFile(b.file, data)
	}
	if err != nil && !b.failed {
		b.log.Warn("the history of guests cannot be saved", "error", err)
	}
	b.failed = err != nil
}

// close has each later guest saved at once, since an agent stops its guests last of all.
func (b *history) close() {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	b.save()
}
