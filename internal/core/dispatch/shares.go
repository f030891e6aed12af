package dispatch

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/usage"
	"github.com/sublet/sublet/internal/fairshare"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// storeSharesEvery spares the store a table that changes every second. A new leader gets a fresh one from the service.
	storeSharesEvery = time.Minute
	// maxRankedPlacements bounds what ranking costs each pass. A busier fleet goes by the table alone.
	maxRankedPlacements = 500
)

// Shares keeps the fair-share plugin supplied.
type Shares struct {
	*commit.Commit
	meter *usage.Meter
	queue *queue.Queue
	// plugin is nil while the settings leave it out.
	plugin *queue.FairShare
	// Table is the latest, which may be newer than the stored one.
	Table               *pb.FairShares
	storedAt, currentAt time.Duration
}

// supply turns to a new queue.
func (s *Shares) supply(q *queue.Queue) {
	s.queue, s.plugin = q, nil
	if i := slices.IndexFunc(q.Plugins(), func(p queue.Plugin) bool { return p.Name == queue.FairShareName }); i >= 0 {
		s.plugin, _ = q.Plugins()[i].Plugin.(*queue.FairShare)
	}
	s.push()
}

func (s *Shares) push() {
	if s.plugin != nil {
		// Neither fails for a message that has been decoded once.
		data, _ := proto.Marshal(s.Table)
		asked, _ := s.plugin.Receive(data)
		s.queue.Recompute(asked)
	}
}

// Take takes a table from the priority service.
func (s *Shares) Take(req *pb.FairShares) *pb.WriteReply {
	s.Table = &pb.FairShares{Digest: req.GetDigest(), Values: req.GetValues(), CountedUntil: req.GetCountedUntil()}
	s.meter.Counted(req.GetCountedUntil().AsTime())
	s.NoteCurrent()
	s.push()
	s.Store()
	return &pb.WriteReply{}
}

// Store puts the latest table in the document, if it is time to.
func (s *Shares) Store() {
	if stored := s.Doc.Shares.Get(fleet.SharesID); stored.GetDigest() != s.Table.GetDigest() &&
		(stored == nil || s.Now.Elapsed-s.storedAt >= storeSharesEvery) {
		s.storedAt = s.Now.Elapsed
		s.Doc.Shares.Put(s.Table)
	}
}

// NoteCurrent records the service's word that the table is up to date.
func (s *Shares) NoteCurrent() { s.currentAt = s.Now.Elapsed }

// Stale says that the service has not given that word lately, or returns "".
func (s *Shares) Stale() string {
	age := s.Now.Elapsed - s.currentAt
	if s.plugin == nil || age < fairshare.StaleAfter {
		return ""
	}
	return fmt.Sprintf("fair shares are stale: the priority service has not brought them up to date for at least %s; "+
		"if it is not running, start it with `sublet serve priority`", units.Duration(age.Truncate(time.Second)))
}

// rank brings the values up to this moment, and reports whether it has. That matters only while users compete.
func (s *Shares) rank() bool {
	if !s.plugin.CanRank() || !s.queue.Contended() || s.Doc.Placements.Len() > maxRankedPlacements {
		return false
	}
	s.plugin.Rank(s.meter.Uncounted())
	s.queue.Recompute(plugin.Recompute{Standings: true})
	return true
}
