package history

import (
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	midnight = time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)
	// Of four cores the owner uses one and guests two. Guests have GPU 3, and the owner half of GPU 5.
	known = &pb.Sample{
		Cores: 4, CpuOwner: 0.25, CpuGuests: 0.5, IoPressure: new(0.1), MemoryTotalBytes: 8 * units.GiB,
		MemoryGuestsBytes: 2 * units.GiB,
		Gpus: []*pb.GpuLoad{
			{Index: 5, OwnerShare: 0.5},
			{Index: 3, GuestsShare: 1, MemoryBytes: 16 * units.GiB, GuestsMemoryBytes: 4 * units.GiB},
		},
	}
	everyone = &pb.Reach{All: true}
	roughly  = cmp.Options{protocmp.Transform(), cmpopts.EquateApprox(1e-5, 0)}
)

// rig is a book on a real bus.
type rig struct {
	bustest.Bus
	t           *testing.T
	admin, conn jetstream.JetStream
	book        *Book
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{Bus: bustest.Start(t), t: t}
	r.admin, r.conn = r.Connect(fleet.Admin), r.Connect(fleet.Metrics)
	r.crash()
	return r
}

// crash replaces the book with one that knows only what is on the bus.
func (r *rig) crash() {
	r.book = New(r.conn, slog.New(slog.DiscardHandler), func(string, time.Time, time.Duration, *pb.Sample) {})
	r.Must(r.book.CatchUp(r.t.Context()))
}

func (r *rig) restart() {
	r.Must(r.book.save(r.t.Context()))
	r.crash()
}

// sampleAt goes round the stream, which would stamp the sample with today's date.
func (r *rig) sampleAt(at time.Time, member string, s *pb.Sample) {
	data, err := bus.Encode(s)
	r.Must(err)
	r.Must(r.book.takeSample(r.t.Context(), &jetstream.RawStreamMsg{Subject: bus.Sample(member), Time: at, Data: data}))
}

func (r *rig) stream(name string) jetstream.Stream {
	stream, err := r.admin.Stream(r.t.Context(), name)
	r.Must(err)
	return stream
}

// publish returns once the stream has the messages.
func (r *rig) publish(stream, subject string, msgs ...proto.Message) {
	last := r.stream(stream).CachedInfo().State.LastSeq + uint64(len(msgs))
	for _, msg := range msgs {
		r.Must(bus.Publish(r.admin.Conn(), subject, msg))
	}
	for r.stream(stream).CachedInfo().State.LastSeq < last {
		time.Sleep(time.Millisecond)
	}
}

func (r *rig) setCap(name string, bytes int64) {
	cfg := r.stream(name).CachedInfo().Config
	cfg.MaxBytes = bytes
	_, err := r.admin.UpdateStream(r.t.Context(), cfg)
	r.Must(err)
}

func (r *rig) fits(page proto.Message) {
	if data, err := bus.Encode(page); err != nil || int64(len(data)) > r.admin.Conn().MaxPayload() {
		r.t.Fatalf("a page takes %d bytes (%v)", len(data), err)
	}
}

func (r *rig) use(req *pb.UseRequest) (rows []*pb.MemberUse) {
	for {
		page, err := r.book.Use(r.t.Context(), req)
		r.Must(err)
		r.fits(page)
		if rows, req.After = append(rows, page.GetRows()...), page.GetNext(); req.GetAfter() == "" {
			return rows
		}
	}
}

func (r *rig) tasks(reach *pb.Reach, req *pb.FinishedRequest) (names []string) {
	for {
		page, err := r.book.Finished(r.t.Context(), reach, req)
		r.Must(err)
		r.fits(page)
		for _, task := range page.GetTasks() {
			names = append(names, task.GetName())
		}
		if req.After = page.GetNext(); req.GetAfter() == "" {
			return names
		}
	}
}

// wantWhole checks that at every step each member's rows are in order, do not overlap, and add up to what it reported.
func (r *rig) wantWhole(seconds float64, members ...string) {
	r.t.Helper()
	for _, tier := range tiers {
		sums, ends := map[string]float64{}, map[string]time.Time{}
		for _, row := range r.use(&pb.UseRequest{Step: durationpb.New(tier.length)}) {
			member, start, length := row.GetMember(), row.GetStart().AsTime(), row.GetLength().AsDuration()
			if start.Before(ends[member]) || length < tier.length {
				r.t.Fatalf("by %s, %v follows a row that ends at %v", tier.name, row, ends[member])
			}
			sums[member], ends[member] = sums[member]+row.GetUpHours()*3600, start.Add(length)
		}
		for _, member := range members {
			if math.Abs(sums[member]-seconds) > 1e-3 {
				r.t.Fatalf("by %s, %s was up for %g s, want %g", tier.name, member, sums[member], seconds)
			}
		}
	}
}

func TestSamplesBecomeHours(t *testing.T) {
	r := newRig(t)
	// 90 s, of which each sample but the first stands for two.
	for second := 0; second < 90; second += 2 {
		r.sampleAt(midnight.Add(time.Duration(second)*time.Second), "m1", known)
	}
	r.sampleAt(midnight.Add(89*time.Second), "m1", known)
	r.sampleAt(midnight.Add(89*time.Second), "m2", &pb.Sample{Cores: 2, CpuOwner: math.NaN(), CpuGuests: math.Inf(1)})
	const h = 90.0 / 3600
	want := []*pb.MemberUse{{
		Member: "m1", Start: timestamppb.New(midnight), Length: durationpb.New(time.Hour), UpHours: h, IoStallHours: 0.1 * h,
		CoreHours:      &pb.Hours{Capacity: 4 * h, Owner: h, Guests: 2 * h},
		GpuHours:       &pb.Hours{Capacity: 2 * h, Owner: h / 2, Guests: h},
		MemoryGibHours: &pb.Hours{Capacity: 8 * h, Guests: 2 * h},
		Cards: []*pb.CardUse{
			{Index: 3, GpuHours: &pb.Hours{Capacity: h, Guests: h}, MemoryGibHours: &pb.Hours{Capacity: 16 * h, Guests: 4 * h}},
			{Index: 5, GpuHours: &pb.Hours{Capacity: h, Owner: h / 2}, MemoryGibHours: &pb.Hours{}},
		},
	}}
	wantCores := &pb.Hours{Capacity: 4*h + 2.0/3600, Owner: h, Guests: 2*h + 2.0/3600}
	for _, when := range []string{"at first", "after a restart"} {
		if diff := cmp.Diff(want, r.use(&pb.UseRequest{Step: durationpb.New(2 * time.Hour), Members: []string{"m1"}}),
			roughly); diff != "" {
			t.Errorf("%s: %s", when, diff)
		}
		sum := r.use(&pb.UseRequest{Step: durationpb.New(day), Fleet: true})
		if len(sum) != 1 || !cmp.Equal(sum[0].GetCoreHours(), wantCores, roughly) ||
			!cmp.Equal(r.book.Summary().Totals.GetGained().GetCoreHours(), wantCores, roughly) {
			t.Errorf("%s, the fleet has %v and %v, want %v", when, sum, r.book.Summary().Totals.GetGained(), wantCores)
		}
		r.restart()
	}
	late := r.use(&pb.UseRequest{Since: timestamppb.New(midnight.Add(70 * time.Second))})
	early := r.use(&pb.UseRequest{Until: timestamppb.New(midnight.Add(10 * time.Second))})
	if len(late) != 2 || len(early) != 1 || !cmp.Equal(early[0].GetUpHours(), 59.0/3600, roughly) {
		t.Errorf("the second minute has %v, and the first %v", late, early)
	}
}

func TestAFloodOfSamplesGainsNothing(t *testing.T) {
	r := newRig(t)
	for i := range 101 {
		r.sampleAt(midnight.Add(time.Duration(i)*10*time.Millisecond), "m1", known)
	}
	r.sampleAt(midnight.Add(50*time.Second), "m1", known)
	r.wantWhole(3, "m1")
}

func TestThinsWithAgeAndLosesNoHour(t *testing.T) {
	r := newRig(t)
	at, samples := midnight, 0
	for ; at.Before(midnight.Add(40 * day)); samples++ {
		r.sampleAt(at, "m1", known)
		if at = at.Add(
			[]time.Duration{20 * time.Second, 4 * time.Minute, 25 * time.Minute, 31 * time.Hour}[samples%4]); samples%15 == 0 {
			r.restart()
			r.wantWhole(float64(samples+1), "m1")
		}
	}
	r.wantWhole(float64(samples), "m1")
	lengths := map[time.Duration]bool{}
	for _, row := range r.use(&pb.UseRequest{}) {
		age, length := r.book.state.start(0).Sub(row.GetStart().AsTime()), row.GetLength().AsDuration()
		if lengths[length] = true; age <= 30*day && length > time.Hour || age > 2*day && length == time.Minute {
			t.Errorf("at the age of %v, a row is %v long", age, length)
		}
	}
	if len(lengths) != len(tiers) {
		t.Errorf("rows are %v long", lengths)
	}
}

func TestThinsSoonerToStayWithinItsCap(t *testing.T) {
	r := newRig(t)
	const minutes, capBytes = 45, 3 * units.MiB
	r.setCap(bus.HistoryStream, capBytes)
	var members []string
	for i := range membersPerPiece + 50 {
		members = append(members, fmt.Sprint("m", i))
	}
	for i := range minutes {
		for _, member := range members {
			r.sampleAt(midnight.Add(time.Duration(i)*time.Minute), member, known)
		}
	}
	r.restart()
	r.wantWhole(minutes, members...)
	rows := r.use(&pb.UseRequest{Members: []string{"m99"}})
	if first, last := rows[0].GetLength().AsDuration(),
		rows[len(rows)-1].GetLength().AsDuration(); first != 10*time.Minute || last != time.Minute {
		t.Errorf("rows go from %v to %v long", first, last)
	}
	// Two tiers are in use.
	if bytes := r.stream(bus.HistoryStream).CachedInfo().State.Bytes; bytes > 2*capBytes/parts {
		t.Errorf("it holds %d bytes", bytes)
	}
}

func TestAClockThatIsSetBackStopsNothing(t *testing.T) {
	r := newRig(t)
	for _, after := range []time.Duration{0, 2 * day, time.Hour, time.Hour + time.Minute} {
		r.sampleAt(midnight.Add(after), "m1", known)
	}
	if rows := r.use(&pb.UseRequest{
		Since: timestamppb.New(midnight.Add(time.Hour)), Until: timestamppb.New(midnight.Add(day)),
	}); len(rows) != 2 {
		t.Errorf("after the step back, it has %v", rows)
	}
}

func ended(keyspace string, n int) *pb.Event {
	return &pb.Event{Finished: &pb.FinishedTask{
		Keyspace: keyspace, Name: fmt.Sprint("t", n), Kind: "task", Result: "ok", Command: strings.Repeat("\x01", 160),
		EndedAt: timestamppb.New(time.Now().Add(time.Duration(n) * time.Second)),
	}}
}

func TestEverythingCountsOnce(t *testing.T) {
	r := newRig(t)
	rounds := 0
	more := func(then string, disturb func()) {
		t.Helper()
		rounds++
		r.publish(bus.SamplesStream, bus.Sample("m1"), known, known)
		r.publish(bus.EventsStream, bus.Event("task.succeed"), ended("ann", rounds))
		r.Must(r.book.CatchUp(t.Context()))
		disturb()
		names, totals := r.tasks(everyone, &pb.FinishedRequest{}), r.book.Summary().Totals
		if len(names) != rounds || totals.GetSamples() != uint64(2*rounds) ||
			totals.GetTasks()["task/ok"] != uint64(rounds) || totals.GetMissedSamples() > 0 {
			t.Fatalf("after %s, it has %v and %v", then, names, totals)
		}
	}
	more("a crash before any write", r.crash)
	more("a restart", r.restart)
	more("a crash", r.crash)
	more("the streams were made anew", func() {
		r.restart()
		for _, name := range []string{bus.SamplesStream, bus.EventsStream} {
			cfg := r.stream(name).CachedInfo().Config
			r.Must(r.admin.DeleteStream(t.Context(), name))
			_, err := r.admin.CreateStream(t.Context(), cfg)
			r.Must(err)
		}
	})
	more("a write by another collector", func() {
		first := r.book
		r.crash()
		r.restart()
		if r.book = first; r.book.save(t.Context()) == nil {
			t.Error("both wrote")
		}
	})

	r.publish(bus.SamplesStream, bus.Sample("m1"), known, known, known)
	r.Must(r.stream(bus.SamplesStream).Purge(t.Context(), jetstream.WithPurgeKeep(1)))
	if r.Must(r.book.CatchUp(t.Context())); r.book.Summary().Totals.GetMissedSamples() != 2 {
		t.Errorf("with two samples dropped, it has %v", r.book.Summary().Totals)
	}
}

func TestFinishedWorkIsPagedAndPrivate(t *testing.T) {
	r := newRig(t)
	var all, anns []string
	for range 2 {
		r.restart()
		var events []proto.Message
		for range 900 {
			e := ended([]string{"ann", "bob", "lab"}[len(all)%3], len(all))
			if all, events = append(all, e.GetFinished().GetName()), append(events, e); e.GetFinished().GetKeyspace() != "bob" {
				anns = append(anns, e.GetFinished().GetName())
			}
		}
		r.publish(bus.EventsStream, bus.Event("task.succeed"), events...)
		r.Must(r.book.CatchUp(t.Context()))
	}
	// Half are stored, and half wait to be.
	if got := r.tasks(everyone, &pb.FinishedRequest{}); !slices.Equal(got, all) {
		t.Errorf("an admin sees %d of %d", len(got), len(all))
	}
	if got := r.tasks(&pb.Reach{Keyspaces: []string{"ann", "lab"}}, &pb.FinishedRequest{}); !slices.Equal(got, anns) {
		t.Errorf("ann sees %d, want %d", len(got), len(anns))
	}
	if got := r.tasks(everyone, &pb.FinishedRequest{Since: timestamppb.New(time.Now().Add(1000 * time.Second))}); len(
		got) == 0 || len(got) > 800 {
		t.Errorf("%d are among the last 800", len(got))
	}
	r.restart()
	r.setCap(bus.HistoryStream, units.MiB)
	r.restart()
	if got := r.tasks(everyone, &pb.FinishedRequest{}); len(got) == 0 || len(got) > 900 ||
		!slices.Equal(got, all[len(all)-len(got):]) {
		t.Errorf("under a small cap it keeps %d", len(got))
	}
}

func TestRefusesWhatItCannotRead(t *testing.T) {
	r := newRig(t)
	for want, req := range map[string]*pb.UseRequest{
		"not a valid name": {Members: []string{"a.b"}}, "not both": {Members: []string{"m1"}, Fleet: true},
		"earlier page": {After: "soon"},
	} {
		if _, err := r.book.Use(t.Context(), req); fleet.CodeOf(err) != fleet.Invalid ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("%v gives %v", req, err)
		}
	}
	newer, err := proto.Marshal(&pb.HistoryHead{Format: format + 1})
	r.Must(err)
	for want, head := range map[string][]byte{"run a newer": newer, "nats stream purge HISTORY": []byte("\xff")} {
		_, err := r.admin.Publish(t.Context(), bus.History(headPart), head)
		r.Must(err)
		r.book.state = nil
		if err := r.book.CatchUp(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	r.Must(r.stream(bus.HistoryStream).Purge(t.Context()))
	r.Must(r.book.CatchUp(t.Context()))
	r.sampleAt(midnight, "m1", known)
	r.restart()
	r.wantWhole(1, "m1")
}
