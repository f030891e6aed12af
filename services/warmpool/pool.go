package warmpool

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/forecast"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	registrationPrefix = "sublet-"
	// maxNameBytes is GitHub's limit on a runner's name.
	maxNameBytes = 64

	firstHold, longestHold = time.Second, 5 * time.Minute
	// After probeAfter failures in a row, runners start one at a time.
	probeAfter = 3
	startAgain = time.Second
	// maxStarts bounds one pass, so that the loop goes on answering while a burst is started.
	maxStarts = 16
)

type pool struct {
	*pb.Pool
	id     name
	source *source
	// problem is the leader's, about the pool's secrets.
	problem string
	// prefix begins the names of this pool's registrations, and no other's of this or any fleet.
	prefix  string
	runners map[string]*runner

	// failures counts the runners that have failed since one last worked.
	failures    int
	failure     string
	failedAt    time.Time
	startErr    error
	registerErr error
	startAt     time.Time
	removingOld bool
}

func (p *pool) update(entry *pb.PoolEntry, src *source, incarnation string) {
	// Whoever changes a pool has probably mended it.
	if p.Pool != nil && !proto.Equal(p.Pool, entry.GetPool()) {
		p.failures, p.startErr = 0, nil
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", incarnation, p.id.keyspace, p.id.name))
	p.Pool, p.source, p.problem, p.prefix =
		entry.GetPool(), src, entry.GetProblem(), fmt.Sprintf("%s%x-", registrationPrefix, sum[:5])
	runners := map[string]*runner{}
	for _, view := range entry.GetRunners() {
		r := p.runners[view.GetName()]
		if r == nil {
			// The end of a name is what sets it apart.
			r = &runner{
				source: src, registration: p.prefix + view.GetName()[max(len(p.prefix)+len(view.GetName())-maxNameBytes, 0):],
			}
		}
		if r.source != src {
			r.job = nil
		}
		r.RunnerView, r.source, runners[view.GetName()] = view, src, r
	}
	p.runners = runners
}

func (p *pool) deleting() bool { return p.GetWork().GetDeleting() }

func (p *pool) sorted() (runners []*runner) {
	for _, name := range slices.Sorted(maps.Keys(p.runners)) {
		runners = append(runners, p.runners[name])
	}
	return runners
}

func (p *pool) hasRegistrations() bool {
	for _, r := range p.runners {
		if r.id() != 0 && !r.deregistered {
			return true
		}
	}
	return false
}

func (p *pool) profile() forecast.Pool {
	return forecast.Pool{
		Name: p.id.name, Repository: p.GetRepository(), Labels: p.GetLabels(), Warm: int(p.GetWarm()),
		Max: int(p.GetMax()), NoForecast: p.Forecast != nil && !p.GetForecast(),
	}
}

// refusal is why the pool may have no runner at all, or "".
func (p *pool) refusal() string {
	if p.GetAllowPublic() {
		return ""
	}
	return p.source.access.Public
}

func (p *pool) refused() bool { return p.refusal() != "" }

func (p *pool) target(now time.Time) forecast.Target {
	switch {
	case p.deleting():
		return forecast.Target{Reason: "none, since it is being deleted"}
	case p.refused():
		return forecast.Target{Reason: "none, since it is open to strangers"}
	}
	profile := p.profile()
	warm, hours := p.warmAt(now)
	profile.Warm, profile.Exact = int(warm), hours != ""
	target := p.source.model.Target(profile, now)
	if hours != "" {
		target.Reason += " (hours " + hours + ")"
	}
	return target
}

func (p *pool) warmAt(now time.Time) (warm uint32, during string) {
	for _, h := range p.GetHours() {
		if hours, err := units.ParseHours(h.GetHours()); err == nil && hours.Include(now) {
			return h.GetWarm(), h.GetHours()
		}
	}
	return p.GetWarm(), ""
}

func (p *pool) heldUntil() time.Time {
	if p.failures == 0 {
		return time.Time{}
	}
	return p.failedAt.Add(backoff(p.failures, firstHold, longestHold))
}

// reconcile does all that a pool has due.
func (s *service) reconcile(ctx context.Context, p *pool) {
	now, runners := time.Now(), p.sorted()
	demand := forecast.Demand{Queued: p.source.queued(p.id.name), Target: p.target(now).Runners, Max: int(p.GetMax())}
	unproved, unclassified := 0, 0
	for _, r := range runners {
		p.noteJob(r, now)
		switch {
		case r.ended():
			if s.reap(ctx, p, r, now); !r.classified {
				unclassified++
			}
		case r.GetState() == pb.RunnerState_RUNNER_STATE_STOPPING:
			demand.Max--
		case p.unwanted(r) && (!r.busy() || r.GetRunner().GetOusted()) || r.leaving:
			s.withdraw(ctx, p, r, now)
			demand.Max--
		default:
			demand.Runners = append(demand.Runners,
				forecast.Runner{Name: r.GetName(), State: r.state(), IdleSince: r.GetStartedAt().AsTime()})
			if !r.online && !r.busy() {
				unproved++
			}
		}
	}
	s.forgetFailed(ctx, p, runners, now)
	// Before the first poll, every runner would seem spare.
	if p.source.polls.from.IsZero() {
		return
	}
	// A runner that has just ended has probably done a job that still seems queued.
	// If not, the poll that it expedites will tell.
	demand.Queued -= unclassified
	// Runners that exit at once would otherwise be replaced as fast as they can be until then.
	demand.Held = p.deleting() || p.refused() || p.source.err != nil || now.Before(p.heldUntil()) ||
		now.Before(p.startAt) || unclassified > int(p.GetMax())
	decision := forecast.Decide(demand, now)
	if p.failures >= probeAfter {
		decision.Start = min(decision.Start, max(1-unproved, 0))
	}
	s.carryOut(ctx, p, demand.Runners, decision, now)
}

func (s *service) carryOut(
	ctx context.Context, p *pool, runners []forecast.Runner, decision forecast.Decision, now time.Time,
) {
	if decision.Start > 0 {
		s.start(ctx, p, decision)
	} else if now.After(p.startAt) {
		p.startErr = nil
	}
	for _, each := range runners {
		r := p.runners[each.Name]
		if slices.Contains(decision.Stop, each.Name) {
			s.withdraw(ctx, p, r, now)
		} else {
			// The next pass tries again.
			_ = s.record(ctx, p, r, r.id(), r.busy() || slices.Contains(decision.Wanted, each.Name))
		}
	}
}

func (s *service) start(ctx context.Context, p *pool, decision forecast.Decision) {
	var downloads []*pb.RunnerDownload
	if len(p.GetSpec().GetCommand()) == 0 {
		if downloads = s.downloadsOf(ctx, p.source); len(downloads) == 0 {
			return
		}
	}
	for i := range min(decision.Start, maxStarts) {
		p.startErr = s.write(ctx, p, &pb.RunnerRequest{
			Action: pb.RunnerAction_RUNNER_ACTION_START, Runner: &pb.Runner{Pool: p.id.name, Wanted: i < decision.StartWanted},
			Downloads: downloads,
		})
		if bus.Transient(p.startErr) {
			p.startErr = nil
			return
		}
		if p.startErr != nil {
			p.startAt = time.Now().Add(startAgain)
			return
		}
	}
}

// compare sets a pool's runners beside GitHub's list as it was at some time after from,
// and removes the registrations that have none.
func (s *service) compare(ctx context.Context, p *pool, registrations []actions.Registration, from time.Time) {
	byID, old := map[int64]actions.Registration{}, map[string]int64{}
	for _, registration := range registrations {
		byID[registration.ID] = registration
		if name := registration.Name; strings.HasPrefix(name, p.prefix) && !registration.Busy {
			old[name] = registration.ID
		}
	}
	for _, r := range p.runners {
		delete(old, r.registration)
		if registration, listed := byID[r.id()]; r.id() != 0 && r.changedAt.Before(from) {
			r.compare(registration, listed)
		}
	}
	if len(old) == 0 || p.removingOld {
		return
	}
	p.removingOld = true
	s.asyncFor(ctx, p.source, func(ctx context.Context, client *actions.Client) func() {
		for name, id := range old {
			if found, err := client.Deregister(ctx, id, name); found && err == nil {
				s.Log.Info("removed a registration that had no runner", "name", name)
			} else if err != nil && !errors.Is(err, actions.ErrBusy) {
				break
			}
		}
		return func() { p.removingOld = false }
	})
}
