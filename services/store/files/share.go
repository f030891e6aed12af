package files

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const reportEvery = time.Second

// total must be called with the lock held.
func (s *Store) total() (total uint64) {
	for _, bytes := range s.held {
		total += bytes
	}
	return total
}

func (s *Store) allowance(others uint64) uint64 {
	return uint64(fleet.Allowance(int(s.maxBytes.Load()), int(others)))
}

// allowances returns what each keyspace holds, and the most that it may.
func (s *Store) allowances() (held, most map[string]uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	total, most := s.total(), map[string]uint64{}
	for keyspace, bytes := range s.held {
		most[keyspace] = s.allowance(total - bytes)
	}
	return maps.Clone(s.held), most
}

// room is how much more the keyspace may hold.
func (s keyspacePart) room() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	held := s.held[s.keyspace]
	return max(held, s.allowance(s.total()-held)) - held
}

// over lists the keyspaces that are over their share.
func (s *Store) over() []string {
	held, most := s.allowances()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(held)),
		func(keyspace string) bool { return held[keyspace] <= most[keyspace] })
}

func (s *Store) lookUpCap(ctx context.Context) error {
	stream, err := s.js.Stream(ctx, objectsStream)
	if err != nil {
		return err
	}
	most := stream.CachedInfo().Config.MaxBytes
	if most <= 0 {
		most = math.MaxInt64
	}
	s.maxBytes.Store(most)
	return nil
}

// reserve counts an upload as held until release is called, so that many at once cannot take the room that is kept for
// others. It looks up the cap again before it refuses, since an admin may just have raised it.
func (s keyspacePart) reserve(ctx context.Context, chunks [][]byte) (release func(), err error) {
	var bytes uint64
	for _, chunk := range chunks {
		bytes += uint64(len(chunk))
	}
	held, ok := s.tryReserve(bytes)
	if !ok {
		if err := s.lookUpCap(ctx); err != nil {
			return nil, err
		}
		held, ok = s.tryReserve(bytes)
	}
	if !ok {
		return nil, fleet.Refuse(fleet.Conflict, "the files of keyspace %s fill its share of the store, with %s; "+
			"fetch or delete some work that `sublet ps --all` lists, which makes room within about %s, "+
			"or have an admin raise the cap of the stream %s",
			s.keyspace, units.Size(held), units.Duration(keepWanted), objectsStream)
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.held[s.keyspace] -= bytes; s.held[s.keyspace] == 0 {
			delete(s.held, s.keyspace)
		}
	}, nil
}

func (s keyspacePart) tryReserve(bytes uint64) (held uint64, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	held = s.held[s.keyspace]
	if held > s.allowance(s.total()-held) || s.maxBytes.Load() == 0 {
		return held, false
	}
	s.held[s.keyspace] += bytes
	return held, true
}

// keepReporting tells the leader who is full, so that it takes and starts no work whose files could not be stored.
func (s *Store) keepReporting(ctx context.Context) {
	for told := []string(nil); bus.Pause(ctx, reportEvery); {
		if s.lookUpCap(ctx) != nil {
			continue
		}
		full := s.over()
		if len(full)+len(told) == 0 || s.report(ctx, &pb.StoreReport{Full: full}) != nil {
			continue
		}
		if slices.ContainsFunc(full, func(keyspace string) bool { return !slices.Contains(told, keyspace) }) {
			s.filled.Raise()
		}
		told = full
	}
}

// report asks once. The next report makes up for one that is lost, and a repeated one could delete more than is needed.
func (s *Store) report(ctx context.Context, report *pb.StoreReport) error {
	ctx, cancel := context.WithTimeout(ctx, reportEvery)
	defer cancel()
	return bus.Request(ctx, s.js.Conn(), bus.API(fleet.Metrics, bus.StoreReport), report, &pb.WriteReply{})
}

// reportCrowded has old tasks go while there is still room for uploads. Chunks that nothing refers to go by themselves,
// so they are no reason for that.
func (s *Store) reportCrowded(ctx context.Context, live map[chunkID]bool) error {
	if err := s.lookUpCap(ctx); err != nil {
		return err
	}
	used := map[string]uint64{}
	s.mu.Lock()
	for name, pack := range s.packs {
		if keep, total := s.survivors(name, live, time.Now()); total > 0 {
			used[pack.keyspace] += pack.bytes * uint64(len(keep)) / uint64(total)
		}
	}
	s.mu.Unlock()
	_, most := s.allowances()
	report := &pb.StoreReport{Full: s.over()}
	for _, keyspace := range slices.Sorted(maps.Keys(used)) {
		if used[keyspace] > most[keyspace]/8*7 {
			report.Crowded = append(report.Crowded, keyspace)
		}
	}
	if len(report.GetCrowded()) == 0 {
		return nil
	}
	return s.report(ctx, report)
}
