package quota

import (
	"cmp"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Receipts indexes the document's by caller.
type Receipts struct {
	*commit.Commit

	bytes   int
	callers map[string]*callerReceipts
}

// NewReceipts counts the age of those that are stored from now.
func NewReceipts(c *commit.Commit) *Receipts {
	s := &Receipts{Commit: c, callers: map[string]*callerReceipts{}}
	s.load()
	return s
}

// No write takes the place of a receipt that may still be asked for. A caller with too many is refused instead.
const (
	// keepReceiptsFor is several times the 32 s for which a client retries. A new leader counts it afresh, so an outage
	// uses none.
	keepReceiptsFor = 2 * time.Minute
	// A caller's latest stay longer, for a client that was suspended in the middle of a write.
	latestReceiptBytes, keepLatestFor = 64 * units.KiB, 24 * time.Hour
	// maxReceiptBytes lets one caller make about 800 small writes a second without end.
	maxReceiptBytes = 32 * units.MiB
	receiptWeight   = 128
)

type callerReceipts struct {
	bytes int
	// kept is oldest first.
	kept []keptReceipt
}

type keptReceipt struct {
	id    string
	bytes int
	since time.Duration
}

func (s *Receipts) load() {
	stored := s.Doc.Receipts.All()
	slices.SortStableFunc(stored, func(a, b *pb.Receipt) int { return cmp.Compare(a.GetVersion(), b.GetVersion()) })
	for _, receipt := range stored {
		s.noteReceipt(receipt)
	}
}

// Store keeps a write's answer, for a retry of it.
func (s *Receipts) Store(id, caller string, reply *pb.WriteReply) {
	receipt := &pb.Receipt{Key: id, Caller: caller, Version: s.Version(), Reply: reply}
	s.Doc.Receipts.Put(receipt)
	s.noteReceipt(receipt)
}

func (s *Receipts) noteReceipt(receipt *pb.Receipt) {
	own := cmp.Or(s.callers[receipt.GetCaller()], &callerReceipts{})
	bytes := receiptWeight + fleet.StoredSize(receipt)
	own.kept, own.bytes = append(own.kept, keptReceipt{receipt.GetKey(), bytes, s.Now.Elapsed}), own.bytes+bytes
	s.callers[receipt.GetCaller()], s.bytes = own, s.bytes+bytes
}

// Check refuses a caller who has too many.
func (s *Receipts) Check(caller string) error {
	own := s.callers[caller]
	if own == nil || own.bytes <= fleet.Allowance(maxReceiptBytes, s.bytes-own.bytes) {
		return nil
	}
	return fleet.Refuse(fleet.TryLater, "%s has made %s lately, and the leader has no room to remember more; "+
		"wait up to %s, and use arrays for many like commands", caller, units.Count(len(own.kept), "write"),
		units.Duration(keepReceiptsFor))
}

// Expire deletes those that no retry can still ask for.
func (s *Receipts) Expire() {
	var due []string
	for caller, own := range s.callers {
		if own.expired(s.Now) {
			due = append(due, caller)
		}
	}
	slices.Sort(due)
	for _, caller := range due {
		own := s.callers[caller]
		for ; own.expired(s.Now) && s.HalfEmpty(); own.kept = own.kept[1:] {
			s.Doc.Receipts.Delete(own.kept[0].id)
			own.bytes, s.bytes = own.bytes-own.kept[0].bytes, s.bytes-own.kept[0].bytes
		}
		if len(own.kept) == 0 {
			delete(s.callers, caller)
		}
	}
}

// expired reports whether the oldest may go.
func (c *callerReceipts) expired(now commit.Clock) bool {
	if len(c.kept) == 0 {
		return false
	}
	age := now.Elapsed - c.kept[0].since
	return age > keepLatestFor || age > keepReceiptsFor && c.bytes > latestReceiptBytes
}
