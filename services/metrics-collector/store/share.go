package store

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const reportEvery = time.Second

// allowances returns what each keyspace holds, and the most that it may.
func (s *Store) allowances() (held, most map[string]uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var total uint64
	for _, bytes := range s.held {
		total += bytes
	}
	most = map[string]uint64{}
	for keyspace, bytes := range s.held {
		most[keyspace] = uint64(fleet.Allowance(int(s.maxBytes.Load()), int(total-bytes)))
	}
	return maps.Clone(s.held), most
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

// checkShare keeps room for others' work to be shipped and saved.
// It looks up the cap again before it refuses, since an admin may just have raised it.
func (s shelf) checkShare(ctx context.Context) error {
	if !slices.Contains(s.over(), s.keyspace) {
		return nil
	}
	err := s.lookUpCap(ctx)
	held, most := s.allowances()
	if err != nil || held[s.keyspace] <= most[s.keyspace] {
		return err
	}
	return fleet.Refuse(fleet.Conflict, "the files of keyspace %s fill its share of the store, with %s; "+
		"fetch or delete some work that `sublet ps --all` lists, which makes room within about %s, "+
		"or have an admin raise the cap of the stream %s",
		s.keyspace, units.Size(held[s.keyspace]), units.Duration(keepWanted), objectsStream)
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
