//go:build linux

package agent

import (
	"context"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/sample"
)

const (
	// The round trip is the least of several, since a busy machine only ever adds to it.
	roundTrips = 10
	// timedEvery is how many samples apart a round trip is timed.
	timedEvery   = 5
	roundTripCap = 200 * time.Millisecond
	// firstSampleOver is short, so that a new member is placed on with its load known.
	firstSampleOver = 100 * time.Millisecond
)

func (a *agent) keepSampling(ctx context.Context) error {
	select {
	case <-a.beats.leased:
	case <-ctx.Done():
		return nil
	}
	sampler, err := sample.New(procfs.DefaultMountPoint, a.CPUs)
	if err != nil {
		return err
	}
	tag := supervisor.Tag(a.supervisor.Dir)
	var trips []time.Duration
	var filter reconcile.SampleFilter
	taken := 0
	for pause := firstSampleOver; bus.Pause(ctx, pause); pause = untilNextSample() {
		sampler.NoGuests = len(a.member.All()) == 0
		s, uses, err := sampler.Take(tag)
		if err == nil {
			s.DiskRoomBytes, err = a.disk.Free(true)
		}
		if err != nil {
			a.Log.Warn("cannot sample the load", "error", err)
			continue
		}
		a.enforcer.Throttle(s, len(a.CPUs), uses)
		a.uses.Store(&uses)
		standing := a.owner.Standing()
		s.ReclaimedIn, s.GpusReclaimedIn = timeUntil(standing.BookedFrom), timeUntil(standing.CardsBookedFrom)
		s.Guests, s.Gpus = a.guestUses(uses), a.enforcer.Loads(tag)
		s.Cores, s.Handbacks = uint32(len(a.CPUs)), a.enforcer.Handbacks()
		send := filter.Pass(s, a.beats.quiet())
		if len(send) == 0 {
			continue
		}
		missing := roundTrips/2 - len(trips)
		if taken++; taken%timedEvery == 0 {
			missing = max(missing, 1)
		}
		for range missing {
			if began := time.Now(); a.control.FlushTimeout(roundTripCap) == nil {
				trips = append(trips[max(0, len(trips)-roundTrips+1):], time.Since(began))
			}
		}
		for _, s := range send {
			if len(trips) > 0 {
				s.Rtt = durationpb.New(slices.Min(trips))
			}
			if bus.PublishCompact(a.control, bus.Sample(a.name), s) == nil {
				a.Ready()
			}
		}
	}
	return nil
}

// untilNextSample leaves no sample so short that the clock's ticks would distort it.
func untilNextSample() time.Duration {
	if pause := wake.Next(fleet.BeatEvery); pause >= fleet.BeatEvery/2 {
		return pause
	}
	return fleet.BeatEvery * 5 / 4
}

func (a *agent) guestUses(byTag map[proc.Tag]*pb.GuestUse) []*pb.GuestUse {
	var uses []*pb.GuestUse
	for _, r := range a.member.All() {
		use := &pb.GuestUse{Directory: r.Name, DiskBytes: runtime.GuestOf(r).Dir.Use.Bytes()}
		runs, _ := a.supervisor.RunsOf(r.Name, "")
		for _, run := range runs {
			used := byTag[proc.Tag(run.GetTag())]
			use.Cores, use.MemoryBytes = use.GetCores()+used.GetCores(), use.GetMemoryBytes()+used.GetMemoryBytes()
			if run.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_GUEST && used != nil {
				use.WantedCores = used.WantedCores
				a.noteUse(r, run, used)
			}
			if (run.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_SETUP || supervisor.Restoring(run)) && used.GetCores() > 0 {
				r.Progress()
			}
		}
		if r.Order() != nil {
			uses = append(uses, use)
		}
	}
	return uses
}

// noteUse leaves out a guest that is parked, which holds its cards' memory in its own.
func (a *agent) noteUse(r *reconcile.Reconciler, run *pb.Run, used *pb.GuestUse) {
	if run.GetParking() == nil && !run.GetEnded() {
		use := reconcile.Use{Cores: used.GetCores(), Bytes: used.GetMemoryBytes()}
		use.GPUs, use.GPUMemoryBytes = a.enforcer.GPUUse(run)
		r.NoteUse(run.GetLaunch().GetAttempt(), use)
	}
}

// timeUntil returns nil for no time.
func timeUntil(t time.Time) *durationpb.Duration {
	if t.IsZero() {
		return nil
	}
	return durationpb.New(max(time.Until(t), 0))
}
