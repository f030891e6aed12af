package priority

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const ledgerFormat = 1

// load replaces the ledger and the position with those stored.
// An old revision from a lagging replica is as good as the newest, since the events after it are read next.
func (t *tally) load(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	bucket, err := bus.Bucket(ctx, t.js, bus.UsageBucket)
	if err != nil {
		return fmt.Errorf("opening the usage ledger: %w", err)
	}
	var ledger fairshare.Ledger
	record, revision := &pb.UsageLedger{}, uint64(0)
	switch entry, err := bucket.Get(ctx, bus.LedgerKey); {
	case errors.Is(err, jetstream.ErrKeyNotFound):
	case err != nil:
		return fmt.Errorf("loading the usage ledger: %w", err)
	case proto.Unmarshal(entry.Value(), record) != nil || record.GetFormat() == 0:
		return fmt.Errorf("the usage ledger is damaged; "+
			"after `nats kv del %s %s` it is counted again from the events that are left", bus.UsageBucket, bus.LedgerKey)
	case record.GetFormat() > ledgerFormat:
		return fmt.Errorf("the usage ledger has format %d, and this release reads only %d; run a newer priority service",
			record.GetFormat(), ledgerFormat)
	default:
		revision, ledger.At = entry.Revision(), record.GetAt().AsTime()
	}
	fill(&ledger.ByAccount, record.GetByAccount())
	fill(&ledger.ByLender, record.GetByLender())
	t.bucket, t.revision, t.ledger, t.position, t.unsaved = bucket, revision, ledger, record.GetPosition(), false
	t.changes++
	return nil
}

// save stores what has been counted, unless another copy has stored its own meanwhile.
// That one is then loaded, so that both agree.
func (t *tally) save(ctx context.Context) error {
	if !t.unsaved {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	data, err := proto.Marshal(&pb.UsageLedger{
		Format: ledgerFormat, Position: t.position, At: timestamppb.New(t.ledger.At), ByAccount: totals(&t.ledger.ByAccount),
		ByLender: totals(&t.ledger.ByLender),
	})
	if err != nil {
		return err
	}
	var revision uint64
	if t.revision == 0 {
		revision, err = t.bucket.Create(ctx, bus.LedgerKey, data)
	} else {
		revision, err = t.bucket.Update(ctx, bus.LedgerKey, data, t.revision)
	}
	switch {
	case err == nil:
		t.revision, t.unsaved = revision, false
	case errors.Is(err, jetstream.ErrKeyExists) || errors.Is(err, jetstream.ErrKeyRevisionMismatch):
		t.bucket, t.unsaved = nil, false
	default:
		return fmt.Errorf("saving the usage ledger: %w", err)
	}
	return nil
}

func totals(book *fairshare.Book) (all []*pb.UsageTotal) {
	for e := range book.All() {
		all = append(all, &pb.UsageTotal{
			User: e.User, Under: e.Under, CoreSeconds: e.CoreSeconds, GpuSeconds: e.GPUSeconds,
			MemoryGibSeconds: e.MemoryGiBSeconds,
		})
	}
	return all
}

func fill(book *fairshare.Book, totals []*pb.UsageTotal) {
	for _, t := range totals {
		book.Add(t.GetUser(), t.GetUnder(), fairshare.Resources{
			CoreSeconds: t.GetCoreSeconds(), GPUSeconds: t.GetGpuSeconds(), MemoryGiBSeconds: t.GetMemoryGibSeconds(),
		})
	}
}
