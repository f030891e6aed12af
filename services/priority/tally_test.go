package priority

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// newTally is a service that has just started. One that is dropped without a save is one that was killed.
func (r *rig) newTally() *tally {
	return &tally{js: r.Connect(fleet.Priority), log: slog.New(slog.DiscardHandler)}
}

func (r *rig) charge(seconds float64) { r.emit(&pb.Charge{User: "alice", CoreSeconds: seconds}) }

func (r *rig) wantTotal(t *tally, want float64) {
	r.t.Helper()
	r.Must(t.catchUp(r.t.Context(), 0))
	if got := t.ledger.Used(fairshare.Association{User: "alice"}).CoreSeconds; got != want {
		r.t.Fatalf("counted %v, want %v", got, want)
	}
}

func (r *rig) events() jetstream.Stream {
	stream, err := r.leader.Stream(r.t.Context(), bus.EventsStream)
	r.Must(err)
	return stream
}

func TestAChargeCountsOnceAcrossCrashesAndCopies(t *testing.T) {
	r := newRig(t)
	a, b := r.newTally(), r.newTally()
	r.charge(1)
	r.wantTotal(a, 1)
	r.wantTotal(b, 1)
	r.charge(2)
	r.wantTotal(a, 3)
	r.Must(a.save(t.Context()))
	r.Must(b.save(t.Context()))
	// Only the stored ledger has these now, so b must not have replaced it with its older one.
	r.Must(r.events().Purge(t.Context()))
	r.charge(4)
	for _, each := range []*tally{a, b, r.newTally()} {
		r.wantTotal(each, 7)
	}
	r.Must(b.save(t.Context()))
	r.charge(8)
	r.wantTotal(a, 15)
	r.Must(a.save(t.Context()))
	// A leader whose clock is behind the last one's.
	r.clock = r.clock.Add(-week)
	r.charge(16)
	for _, each := range []*tally{a, b, r.newTally()} {
		r.wantTotal(each, 31)
	}
}

func TestItSavesWhenItStops(t *testing.T) {
	r := newRig(t)
	r.lead()
	stop := r.serve()
	r.charge(1)
	r.awaitTable(map[string]float64{"/alice": 1. / 3, "/bob": 1, "/carol": 1})
	r.emit(&pb.Charge{User: "bob", CoreSeconds: 5})
	want := map[string]float64{"/alice": 2. / 3, "/bob": 1. / 3, "/carol": 1}
	r.awaitTable(want)
	stop()
	r.Must(r.events().Purge(t.Context()))
	r.locked(func() { r.accounting.Digest, r.table = "", nil })
	r.serve()
	r.awaitTable(want)
}

func TestABacklogIsReadPastWhatIsNoCharge(t *testing.T) {
	r := newRig(t)
	for _, kind := range []string{chargedKind, "move.done"} {
		_, err := r.leader.Publish(t.Context(), bus.Event(kind), []byte("not JSON"))
		r.Must(err)
	}
	for range eventsPerPage + 2 {
		r.charge(1)
	}
	r.wantTotal(r.newTally(), eventsPerPage+2)
}

func TestANewStreamIsReadFromItsStart(t *testing.T) {
	r := newRig(t)
	replace := func() {
		cfg := r.events().CachedInfo().Config
		r.Must(r.leader.DeleteStream(t.Context(), cfg.Name))
		_, err := r.leader.CreateStream(t.Context(), cfg)
		r.Must(err)
	}
	a, began := r.newTally(), r.clock
	r.charge(1)
	r.charge(2)
	r.wantTotal(a, 3)
	// A shorter one, and then one that has grown past the old place.
	replace()
	r.charge(4)
	r.wantTotal(a, 7)
	replace()
	r.charge(8)
	r.charge(16)
	r.wantTotal(a, 31)
	// One from a backup, with a charge that has been counted.
	replace()
	now := r.clock
	r.clock = began
	r.charge(1)
	r.wantTotal(a, 31)
	r.clock = now
	r.charge(32)
	r.wantTotal(a, 63)
}

func TestAFullLedgerFitsItsBucketAgainAndAgain(t *testing.T) {
	r := newRig(t)
	a := r.newTally()
	r.wantTotal(a, 0)
	const entries = fairshare.MaxBookBytes / (2*63 + fairshare.EntryBytes)
	for i := range entries {
		a.ledger.Charge(r.clock, fairshare.Charge{
			Association: fairshare.Association{User: longName(i), Account: longName(i)}, Lender: longName(-1),
			Resources: fairshare.Resources{CoreSeconds: 1, GPUSeconds: 1, MemoryGiBSeconds: 1},
		})
	}
	for range 10 {
		a.unsaved = true
		r.Must(a.save(t.Context()))
	}
	b := r.newTally()
	if r.wantTotal(b, 0); b.ledger.Balances()[longName(-1)].Lent.GPUSeconds != entries ||
		len(totals(&b.ledger.ByAccount)) != entries {
		t.Errorf("loaded %d totals of %d", len(totals(&b.ledger.ByAccount)), entries)
	}
}

func TestAnUnreadableLedgerIsKeptUntilItIsDeleted(t *testing.T) {
	r := newRig(t)
	r.charge(1)
	bucket, err := r.Connect(fleet.Admin).KeyValue(t.Context(), bus.UsageBucket)
	r.Must(err)
	a := r.newTally()
	for stored, want := range map[string]string{"rubbish": "nats kv del usage ledger", "\x08\x02": "has format 2"} {
		_, err := bucket.PutString(t.Context(), bus.LedgerKey, stored)
		r.Must(err)
		if err := a.catchUp(t.Context(), 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	r.Must(bucket.Delete(t.Context(), bus.LedgerKey))
	r.wantTotal(a, 1)
	r.Must(a.save(t.Context()))
	r.Must(r.events().Purge(t.Context()))
	r.wantTotal(r.newTally(), 1)
}
