//go:build linux

package owner

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxBooked, maxEvictions = 64, 64

// book adds a reclaim that has yet to begin. Giving the same one twice changes nothing.
func book(record *pb.LendingRecord, order *pb.Reclaim) error {
	r := &pb.Reclaim{Gpus: union(order.GetGpus(), nil), From: order.GetFrom(), Until: order.GetUntil()}
	switch {
	case !r.GetFrom().IsValid() || order.GetCommand() != "":
		return errors.New("a booked reclaim takes a time from which it holds, and no command")
	case r.GetUntil() != nil && !r.GetUntil().AsTime().After(r.GetFrom().AsTime()):
		return errors.New("a booked reclaim has to end after it begins")
	case slices.ContainsFunc(record.GetBooked(), func(old *pb.Reclaim) bool { return proto.Equal(old, r) }):
		return nil
	case len(record.GetBooked()) >= maxBooked:
		return fmt.Errorf("it has %d reclaims booked already; drop them with `sublet reclaim --cancel`", maxBooked)
	}
	if err := checkGPUs(record, r); err != nil {
		return err
	}
	record.Booked = append(record.Booked, r)
	slices.SortStableFunc(record.Booked,
		func(a, b *pb.Reclaim) int { return a.GetFrom().AsTime().Compare(b.GetFrom().AsTime()) })
	return nil
}

// evict never shortens an eviction that holds.
func evict(record *pb.LendingRecord, order *pb.Eviction) error {
	if err := cmp.Or(fleet.CheckName(order.GetKeyspace()), fleet.CheckName(order.GetName())); err != nil {
		return err
	}
	if !order.GetUntil().IsValid() {
		return errors.New("an eviction takes a time until which it holds")
	}
	for _, old := range record.GetEvictions() {
		if evicted(old) == evicted(order) {
			if order.GetUntil().AsTime().After(old.GetUntil().AsTime()) {
				old.Until = order.GetUntil()
			}
			return nil
		}
	}
	if len(record.GetEvictions()) >= maxEvictions {
		return fmt.Errorf("it keeps %d pieces of work away already; "+
			"end that with `sublet lend`, and choose whose work runs with `sublet lend --users`", maxEvictions)
	}
	record.Evictions = append(record.Evictions,
		&pb.Eviction{Keyspace: order.GetKeyspace(), Name: order.GetName(), Until: order.GetUntil()})
	return nil
}

func evicted(e *pb.Eviction) string { return fleet.Qualify(e.GetKeyspace(), e.GetName()) }

// advance begins the booked reclaims whose time has come, and drops what has lapsed. It reports whether it did any.
func advance(record *pb.LendingRecord, now time.Time) (changed bool) {
	for len(record.GetBooked()) > 0 && !now.Before(record.GetBooked()[0].GetFrom().AsTime()) {
		r := record.GetBooked()[0]
		record.Booked, changed = record.GetBooked()[1:], true
		record.Reclaims = append(record.Reclaims, &pb.Reclaim{Gpus: r.GetGpus(), Until: r.GetUntil()})
	}
	had := len(record.GetReclaims()) + len(record.GetEvictions())
	record.Reclaims = slices.DeleteFunc(record.Reclaims, func(r *pb.Reclaim) bool { return !holds(r, now) })
	record.Evictions = slices.DeleteFunc(record.Evictions,
		func(e *pb.Eviction) bool { return !now.Before(e.GetUntil().AsTime()) })
	return changed || len(record.GetReclaims())+len(record.GetEvictions()) != had
}
