//go:build linux

package enforce

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Idle priority is a small weight and not none. It is given to each guest's session,
// while all of an owner's job shares one session's, so a job on every core loses more the more guests there are.
// Guests that want CPU then stand still for most of each second.
const (
	// Above wantsAll the owner would use whatever guests leave. From mayWantAll that is found out by trying, now and then.
	wantsAll, mayWantAll = 0.9, 0.45
	noRoom               = 0.95
	tryEvery             = time.Minute
	throttleFor          = fleet.BeatEvery * 19 / 20
	// hungryFor covers the seconds in which a throttled guest gets less than the clock's tick.
	hungryFor = 10 * time.Second
)

// throttle belongs to the goroutine that samples.
type throttle struct {
	tryAt  time.Duration
	usedAt map[string]time.Duration
	// sparesAll says that the owner needs every core, and that no weight gives it to them.
	sparesAll bool
	// sparing says that the supervisor was last asked to spare something.
	sparing bool
}

// Throttle takes each sample of the lent cores, and holds guests back until the next where their weight does not.
// Without scopes, they stand still for most of that time if the owner wants the CPU.
func (e *Enforcer) Throttle(s *pb.Sample, lent int, uses map[proc.Tag]*pb.GuestUse) {
	scopes := e.Supervisor.Isolation().GetScopes()
	if e.SparesCores() {
		spare := toSpare(s, lent)
		e.throttle.sparesAll = spare.GetAll()
		e.spare(spare)
	} else if scopes {
		// Guests have next to nothing then, but the kernel is slow to move the owner onto a core that they hold.
		full := s.GetCpuOwner() >= mayWantAll && s.GetCpuOwner()+s.GetCpuSublet() >= wantsAll
		e.spare(&pb.Spare{All: full})
	}
	if scopes {
		return
	}
	runs, _ := e.Supervisor.Runs(reconcile.Living)
	if keys := e.throttle.choose(proc.Now(), s, runs, uses); len(keys) > 0 {
		_ = e.Supervisor.Throttle(keys, proc.Now()+throttleFor) // They are still at idle priority.
	}
}

// spare lets the supervisor sleep while there is nothing to spare.
func (e *Enforcer) spare(spare *pb.Spare) {
	was := e.throttle.sparing
	if e.throttle.sparing = spare.GetAll() || spare.GetCores() > 0; was || e.throttle.sparing {
		_ = e.Supervisor.Spare(spare) // The next sample tries again, and what is not renewed lapses.
	}
}

// choose returns the runs that are to stand still after this sample.
// Work with a port is spared, since someone may be waiting for its answer.
func (th *throttle) choose(
	now time.Duration, s *pb.Sample, runs []*pb.Run, uses map[proc.Tag]*pb.GuestUse,
) (keys []string) {
	usedAt := map[string]time.Duration{}
	for _, run := range runs {
		l := run.GetLaunch()
		at, known := th.usedAt[l.GetKey()]
		if uses[proc.Tag(run.GetTag())].GetCores() > 0 {
			at, known = now, true
		}
		if known && now-at < hungryFor && len(l.GetPorts()) == 0 && l.GetKind() != pb.RunKind_RUN_KIND_EXEC {
			usedAt[l.GetKey()], keys = at, append(keys, l.GetKey())
		}
	}
	th.usedAt = usedAt
	switch owner := s.GetCpuOwner(); {
	case owner >= wantsAll || th.sparesAll:
		return keys
	case owner >= mayWantAll && owner+s.GetCpuGuests()+s.GetCpuSublet() >= noRoom && now >= th.tryAt && len(keys) > 0:
		th.tryAt = now + tryEvery
		return keys
	}
	return nil
}
