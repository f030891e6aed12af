package control

import (
	"cmp"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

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

// receipts indexes the document's by caller.
type receipts struct {
	bytes   int
	callers map[string]*callerReceipts
}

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

func (s *State) loadReceipts() {
	s.receipts.callers = map[string]*callerReceipts{}
	stored := s.doc.Receipts.All()
	slices.SortStableFunc(stored, func(a, b *pb.Receipt) int { return cmp.Compare(a.GetVersion(), b.GetVersion()) })
	for _, receipt := range stored {
		s.noteReceipt(receipt)
	}
}

func (s *State) noteReceipt(receipt *pb.Receipt) {
	own := cmp.Or(s.receipts.callers[receipt.GetCaller()], &callerReceipts{})
	bytes := receiptWeight + fleet.StoredSize(receipt)
	own.kept, own.bytes = append(own.kept, keptReceipt{receipt.GetKey(), bytes, s.now.Elapsed}), own.bytes+bytes
	s.receipts.callers[receipt.GetCaller()], s.receipts.bytes = own, s.receipts.bytes+bytes
}

func (s *State) checkReceipts(in Write) error {
	own := s.receipts.callers[in.Caller]
	if own == nil || in.Request.GetKey() == "" ||
		own.bytes <= fleet.Allowance(maxReceiptBytes, s.receipts.bytes-own.bytes) {
		return nil
	}
	return fleet.Refuse(fleet.TryLater, "%s has made %s lately, and the leader has no room to remember more; "+
		"wait up to %s, and use arrays for many like commands", in.Caller, units.Count(len(own.kept), "write"),
		units.Duration(keepReceiptsFor))
}

func (s *State) expireReceipts() {
	var due []string
	for caller, own := range s.receipts.callers {
		if own.expired(s.now) {
			due = append(due, caller)
		}
	}
	slices.Sort(due)
	for _, caller := range due {
		own := s.receipts.callers[caller]
		for ; own.expired(s.now) && s.doc.Pending() < maxPendingKeys/2; own.kept = own.kept[1:] {
			s.doc.Receipts.Delete(own.kept[0].id)
			own.bytes, s.receipts.bytes = own.bytes-own.kept[0].bytes, s.receipts.bytes-own.kept[0].bytes
		}
		if len(own.kept) == 0 {
			delete(s.receipts.callers, caller)
		}
	}
}

// expired reports whether the oldest may go.
func (c *callerReceipts) expired(now Clock) bool {
	if len(c.kept) == 0 {
		return false
	}
	age := now.Elapsed - c.kept[0].since
	return age > keepLatestFor || age > keepReceiptsFor && c.bytes > latestReceiptBytes
}
