//go:build linux

package owner

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const maxReclaims = 256

const reclaimed = "is reclaimed by its owner"

func endless(r *pb.Reclaim) bool { return r.GetUntil() == nil && r.GetPid() == 0 }

func holds(r *pb.Reclaim, now time.Time) bool {
	return endless(r) || r.GetUntil() != nil && now.Before(r.GetUntil().AsTime()) ||
		r.GetPid() != 0 && proc.Birth(int(r.GetPid())) == r.GetBirth()
}

func standingOf(record *pb.LendingRecord, now, typed time.Time) Standing {
	terms := record.GetTerms()
	s := Standing{
		Users: slices.Clone(terms.GetUsers()), DiskBytes: terms.GetDiskBytes(), GPUReserveBytes: terms.GetGpuReserveBytes(),
		NoHold: terms.GetNoHold(), GPUIdle: terms.GetGpuIdle().AsDuration(),
	}
	for _, e := range record.GetEvictions() {
		s.Evicted = append(s.Evicted, evicted(e))
	}
	for _, r := range slices.Backward(record.GetBooked()) {
		if len(r.GetGpus()) == 0 {
			s.BookedFrom = r.GetFrom().AsTime()
		} else {
			s.CardsBookedFrom = r.GetFrom().AsTime()
		}
	}
	var cards []uint32
	for _, r := range record.GetReclaims() {
		cards, s.Reclaimed = union(cards, r.GetGpus()), s.Reclaimed || len(r.GetGpus()) == 0
	}
	s.Cards = converted[int](cards)
	hours, _ := units.ParseHours(terms.GetHours()) // They were checked on their way in.
	switch idle := terms.GetIdle().AsDuration(); {
	case s.Reclaimed:
		s.Withheld = reclaimed
	case !hours.Include(now):
		s.Withheld = "is not lent now, but only " + hours.String()
	case idle > 0 && now.Sub(typed) < idle:
		s.Withheld = "has someone at its keyboard"
	}
	return s
}

// covers reports whether these cards, or with none the whole member, are reclaimed.
func (s Standing) covers(cards []int) bool {
	return s.Reclaimed || len(cards) > 0 &&
		!slices.ContainsFunc(cards, func(card int) bool { return !slices.Contains(s.Cards, card) })
}

func checkGPUs(record *pb.LendingRecord, r *pb.Reclaim) error {
	for _, gpu := range r.GetGpus() {
		if !slices.Contains(record.GetGpus(), gpu) {
			return fmt.Errorf("it lends no GPU %d; leave --gpu out to reclaim all of it", gpu)
		}
	}
	return nil
}

// addReclaim never shortens one that holds, and giving the same one twice changes nothing.
func addReclaim(record *pb.LendingRecord, r *pb.Reclaim) error {
	if err := checkGPUs(record, r); err != nil {
		return err
	}
	for _, old := range record.GetReclaims() {
		if slices.Equal(old.GetGpus(), r.GetGpus()) && old.GetPid() == r.GetPid() && old.GetBirth() == r.GetBirth() {
			if endless(r) || !endless(old) && r.GetUntil().AsTime().After(old.GetUntil().AsTime()) {
				old.Until = r.GetUntil()
			}
			return nil
		}
	}
	if len(record.GetReclaims()) >= maxReclaims {
		return fmt.Errorf("it has %d reclaims already; "+
			"wait for some of their commands to end, or end them all with `sublet lend`", maxReclaims)
	}
	record.Reclaims = append(record.Reclaims, r)
	return nil
}

func lend(record *pb.LendingRecord, change *pb.LendingChange) error {
	terms := &pb.Lending{}
	proto.Merge(terms, record.GetTerms())
	to, from := terms.ProtoReflect(), change.GetTerms().ProtoReflect()
	for _, name := range change.GetFields() {
		switch field := to.Descriptor().Fields().ByName(protoreflect.Name(name)); {
		case field == nil:
			return fmt.Errorf("its agent knows no term %.80q; restart it with this release", name)
		case from.Has(field):
			to.Set(field, from.Get(field))
		default:
			to.Clear(field)
		}
	}
	if _, err := units.ParseHours(terms.GetHours()); err != nil {
		return err
	}
	// Whoever changes a term may well be at work on the machine, so only an order that names none gives it back.
	if record.Terms = terms; len(change.GetFields()) == 0 {
		record.Reclaims, record.Evictions = nil, nil
	}
	return nil
}
