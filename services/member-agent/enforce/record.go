//go:build linux

package enforce

import (
	"log/slog"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// cardsRecord keeps which cards rest and which of the owner's processes are idle. Without it a new agent would lend the
// former at once, and park its guests for the latter.
type cardsRecord struct {
	file string
	log  *slog.Logger
	// earlier is what the last agent left, and saved what the file holds now.
	earlier, saved *pb.CardsRecord
}

func readCardsRecord(dir string, log *slog.Logger) *cardsRecord {
	r := &cardsRecord{file: filepath.Join(dir, "cards.json"), log: log, earlier: &pb.CardsRecord{Format: home.Format}}
	if err := home.ReadRecord(r.file, r.earlier); err != nil {
		log.Warn("cannot tell which GPUs were resting", "error", err)
		r.earlier = &pb.CardsRecord{}
	}
	r.saved = r.earlier
	return r
}

// recall tells a card that has just been found what was known of it.
func (r *cardsRecord) recall(c *card) {
	if used := r.earlier.GetUsed()[c.UUID]; used != nil {
		if c.ownerAt = used.AsTime(); time.Until(c.ownerAt) > 0 {
			c.ownerAt = time.Now()
		}
	}
	for _, p := range r.earlier.GetProcesses() {
		if int(p.GetGpu()) == c.Index {
			c.wasIdle = append(c.wasIdle, p)
		}
	}
}

// compose is called under the enforcer's lock. A card's use is rounded up to the minute while it lasts, so that the
// record changes no more often than that.
func (r *cardsRecord) compose(cards []*card) *pb.CardsRecord {
	record := proto.CloneOf(r.earlier)
	record.Format, record.Processes = home.Format, nil
	for _, c := range cards {
		used := c.ownerAt
		if c.ownerOn {
			used = used.Truncate(time.Minute).Add(time.Minute)
		}
		if !used.IsZero() {
			proto.Merge(record, &pb.CardsRecord{Used: map[string]*timestamppb.Timestamp{c.UUID: timestamppb.New(used)}})
		}
		for _, p := range c.blockers() {
			if p.GetIdle() {
				record.Processes = append(record.Processes, p)
			}
		}
	}
	return record
}

// save is not tried again until there is news, since a failure costs no more than a card's rest.
func (r *cardsRecord) save(record *pb.CardsRecord) {
	if proto.Equal(record, r.saved) {
		return
	}
	r.saved = record
	if err := home.WriteRecord(r.file, record); err != nil {
		r.log.Warn("cannot record which GPUs are resting", "error", err)
	}
}
