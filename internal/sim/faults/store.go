package faults

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// store is the fleet's bucket.
type store struct {
	records map[string]proto.Message
	// revision is the head's.
	revision uint64
}

func newStore() store {
	return store{records: map[string]proto.Message{fleet.HeadKey: &pb.Head{Incarnation: "sim"}}}
}

func stored[R proto.Message](s store, key string) R {
	record, _ := s.records[key].(R)
	return record
}

func (s store) head() *pb.Head { return stored[*pb.Head](s, fleet.HeadKey) }

// commit is the compare-and-set on the head.
func (w *world) commit(revision uint64, changes []fleet.Change) bool {
	if revision != w.store.revision {
		return false
	}
	w.store.revision++
	for _, change := range changes {
		if delete(w.store.records, change.Key); change.Record != nil {
			w.store.records[change.Key] = change.Record
		}
	}
	w.checkCommit(changes)
	return true
}

func (s store) load() *fleet.Document {
	doc := fleet.New(s.head())
	for _, key := range slices.Sorted(maps.Keys(s.records)) {
		// That cannot fail.
		_ = doc.Load(key, func(into proto.Message) error { proto.Merge(into, s.records[key]); return nil })
	}
	return doc
}
