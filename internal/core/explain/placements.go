// Package explain says what work is doing or waiting for, by asking the rules that decide for it. It changes nothing.
package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/move"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Explainer answers `sublet why`.
type Explainer struct {
	*commit.Commit
	view       sched.View
	rebalancer *sched.Rebalancer
	members    *liveness.Tracker
	placements *placement.Lifecycle
	moves      *move.Moves
	work       *work.Work
	queue      *dispatch.Queue
	dispatcher *dispatch.Dispatcher
}

// NewExplainer keeps nothing of its own.
func NewExplainer(c *commit.Commit, view sched.View, rebalancer *sched.Rebalancer, members *liveness.Tracker,
	placements *placement.Lifecycle, moves *move.Moves, work *work.Work, queue *dispatch.Queue,
	dispatcher *dispatch.Dispatcher,
) *Explainer {
	return &Explainer{c, view, rebalancer, members, placements, moves, work, queue, dispatcher}
}

// lossNotes is for `why`.
func (s *Explainer) lossNotes(p *pb.Placement) []string {
	notes := interruptionNotes(s.Doc.Label(p), p.GetInterruptions())
	if why := p.GetSnapshotError(); why != "" {
		notes = append(notes,
			"the last snapshot of "+s.Doc.Label(p)+" failed: "+why+"; if its member were lost, "+s.placements.Origin(p))
	}
	return notes
}

func interruptionNotes(label string, interruptions []*pb.Interruption) (notes []string) {
	for _, i := range interruptions {
		notes = append(notes, label+": "+words.Interruption(label, i))
	}
	return notes
}

// parkingNotes says beforehand that a guest would have to stop for its card's owner.
func (s *Explainer) parkingNotes(p *pb.Placement) []string {
	why := s.view.Cards().Unparkable(p)
	if why == "" || s.members.ShownState(p) != pb.PlacementState_PLACEMENT_STATE_RUNNING {
		return nil
	}
	return []string{fmt.Sprintf("if the owner of %s comes back, %s cannot be parked and is asked to save and stop: %s",
		p.GetMember(), s.Doc.Label(p), why)}
}

func (s *Explainer) explainParked(p *pb.Placement, unit fleet.Unit) (now, change string) {
	yield, settings := s.members.ReportOf(p).GetYield(), s.Doc.Settings()
	since, lentAgain := yield.GetSince().AsDuration(), p.GetMember()+" being free for it again"
	now = "it has been parked for " + units.Seconds(since) + ", as " + p.GetParked()
	if s.members.ReportOf(p).GetPhase() != pb.Phase_PHASE_ALIVE {
		if now = "it may not start, as " + p.GetParked(); p.GetLastExit() != "" {
			now += "; last time it " + p.GetLastExit()
		}
	}
	switch rooted := s.Doc.Rooted(unit); {
	case rooted != "":
		return now + ", and " + rooted + " never moves", lentAgain
	case since < settings.OwnerFor:
		return now, lentAgain + "; or in " + units.Seconds(settings.OwnerFor-since) + " it moves, if a member has room"
	case yield.GetStuck() && since < settings.ParkFor:
		return now + "; its GPU memory does not fit beside the owner's, so it cannot wake to save",
			"room on the card; or in " + units.Seconds(settings.ParkFor-since) +
				" it resumes elsewhere from its last saved files"
	}
	why, remedy := s.whyNowhere(unit)
	return now + "; it has nowhere to go: " + why, lentAgain + ", or " + remedy
}

// An agent freezes, dumps, thaws and restores a process under the usual orders to stop and to run.
// What is left to the leader is to know where it fits.

func (s *Explainer) processNotes(p *pb.Placement) []string {
	trouble, can := p.GetProcess().GetTrouble(), fleet.MobilityOf(s.Doc.Spec(p))
	switch {
	case can.Tries():
		return s.leavingNotes(p)
	case can.SystemLayer != nil && !can.Live && fleet.Started(p):
		return []string{fmt.Sprintf("if %s has to leave %s, it gets its stop signal, since its layer at %s lies among "+
			"the system's files, where it cannot be dumped; put that elsewhere for it to move live",
			s.Doc.Label(p), p.GetMember(), can.SystemLayer.GetPath())}
	case trouble == "" || !can.Live:
		return nil
	case can.FallsBack:
		return []string{fmt.Sprintf("%s falls back on its directory: last time %s", s.Doc.Label(p), trouble)}
	}
	return []string{
		fmt.Sprintf("%s cannot leave its member, and gets no snapshots: last time %s; "+
			"with the fallback restart it would start anew from its directory", s.Doc.Label(p), trouble),
	}
}

// leavingNotes says beforehand how work that names no mode would leave its member.
func (s *Explainer) leavingNotes(p *pb.Placement) []string {
	name, process := s.Doc.Label(p), p.GetProcess()
	if p.GetMove() != "" || !s.Doc.Up(p.GetMember()) {
		return nil
	}
	if process.GetDumped() && p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED {
		return []string{name + " rests as a dump, and loses nothing: it waits for a member that can restore its process"}
	}
	if !fleet.Started(p) {
		return nil
	}
	how := "it moves live, and loses nothing"
	switch l := s.view.Leaving(p); {
	case !l.Alive():
		how = "it gets its stop signal, since " + l.Why
	case process.GetTrouble() != "":
		how = "it is likely to get its stop signal, since last time " + process.GetTrouble()
	case l.Why != "":
		how = "it moves live to a member such as " + l.LiveTo + "; elsewhere it gets its stop signal, since " + l.Why
	}
	return []string{fmt.Sprintf("if %s has to leave %s, %s", name, p.GetMember(), how)}
}

// Why explains a program or task by asking the rules that decide for it.
func (s *Explainer) Why(req *pb.NameRequest) (*pb.Explanation, error) {
	if t, index, placements, err := s.Doc.Find.Subtasks(req.GetKeyspace(), req.GetName()); err != nil {
		return nil, err
	} else if t != nil {
		return s.whyTask(t, index, placements), nil
	}
	program, replicas, err := s.Doc.Find.Replicas(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	return s.explainAll(&pb.Explanation{Name: program.GetName(), Notes: s.programNotes(program)}, replicas), nil
}

func (s *Explainer) explainAll(why *pb.Explanation, replicas []*pb.Placement) *pb.Explanation {
	if len(replicas) > fleet.DetailedRows {
		why.Notes = append(why.Notes,
			fmt.Sprintf("these are its first %d placements; ask about another as %s/INDEX", fleet.DetailedRows, why.GetName()))
		replicas = replicas[:fleet.DetailedRows]
	}
	for _, p := range replicas {
		unit := s.Doc.UnitOf(p)
		e := &pb.PlacementExplanation{
			Index: p.GetIndex(), Member: p.GetMember(), State: s.members.ShownState(p), Reason: p.GetReason(),
		}
		e.Now, e.Change = s.explain(p, unit)
		if kept := p.GetDirectory().GetKeptFiles(); len(kept) > 0 {
			why.Notes = append(why.Notes, fmt.Sprint("index ", p.GetIndex(), " ", words.Kept(kept)))
		}
		why.Notes = slices.Concat(why.Notes, s.processNotes(p), s.parkingNotes(p), s.lossNotes(p))
		if fleet.Started(p) && p.GetParked() == "" && s.Doc.Up(p.GetMember()) {
			if note := s.view.Disturbance(unit); note != "" && !slices.Contains(why.GetNotes(), note) {
				why.Notes = append(why.Notes, note)
			}
		}
		if p.GetMove() == "" && !s.Doc.Program(p).GetEverywhere() {
			e.Candidates = move.Candidates(s.moves.ShownRanking(unit), p.GetMember())
		}
		why.Placements = append(why.Placements, e)
	}
	return why
}

func (s *Explainer) programNotes(program *pb.Program) []string {
	var notes []string
	covered, outdated := fleet.Set{}, 0
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		if covered.Add(p.GetMember()); p.GetSpec() != program.GetSpec() && !fleet.Retired(p) {
			outdated++
		}
	}
	if outdated > 0 {
		note := fmt.Sprintf("its new spec has yet to reach %s", units.Count(outdated, "replica"))
		if p := s.work.Programs.Unproved(program); p != nil {
			note += "; the roll-out waits for " + s.Doc.Label(p) + " to prove ok"
		}
		notes = append(notes, note)
	}
	switch {
	case program.GetDeleting():
	case program.GetReplicas() == 0:
		notes = append(notes, "it has replicas: 0; raise that and apply it again")
	case program.GetEverywhere():
		for _, c := range s.view.Rank(s.view.Demand(fleet.Unit{fleet.NewReplica(program, 0)})) {
			if c.Refusal != nil && !covered.Has(c.Member) && len(notes) < fleet.DetailedRows {
				notes = append(notes, fmt.Sprintf("it is not on %s, which %s", c.Member, c.Refusal.String()))
			}
		}
	}
	return notes
}

// explain says what a placement is doing or waiting for, and what would change that.
func (s *Explainer) explain(p *pb.Placement, unit fleet.Unit) (now, change string) {
	if p.GetParked() != "" && p.GetMove() == "" && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && s.Doc.Up(p.GetMember()) {
		return s.explainParked(p, unit)
	}
	if s.Doc.Program(p).GetLockstep() {
		if now, change = s.explainRank(p); now != "" {
			return now, change
		}
	}
	if t := s.Doc.Task(p); t != nil {
		if now, change = s.explainRetry(t, p); now != "" {
			return now, change
		}
		if now, change = s.explainSubtask(t, p); now != "" {
			return now, change
		}
	}
	member, r := p.GetMember(), s.members.ReportOf(p)
	switch {
	case p.GetMove() != "":
		return s.moves.Explain(s.Doc.Moves.Get(p.GetMove()))
	case fleet.Retired(p) && member != "" && !s.Doc.Up(member):
		return "it is no longer wanted, but " + member +
				" is down and may still be running it; no successor starts meanwhile",
			fmt.Sprintf("%s returning, or its lease running out in %s",
				member, units.Seconds(s.members.LeaseRunsOut(member, p)-s.members.Silence(member)))
	case fleet.Retired(p):
		return "it is no longer wanted, and is removed once it has stopped", "nothing; its directory goes with it"
	case member == "":
		return s.explainWait("it", unit)
	case !s.Doc.Up(member):
		return s.explainLost(p, unit)
	}
	if cause, why := s.moves.Compulsion(unit); cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED {
		return s.explainForced(p, unit, why)
	}
	if p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		wait, _ := s.placements.Backoff.Left(fleet.PlacementID(p))
		change = fmt.Sprintf("read `sublet logs %s`, mend the cause and apply it again", s.Doc.Label(p))
		if p.GetLastEnd() == pb.End_END_UNSTARTED {
			change = "mend that, and apply it again if its file has changed"
		} else if p.GetLastEnd() == pb.End_END_CLEAN {
			change = "a program is expected to stay up, and is restarted whatever its exit code; " +
				"run it in the foreground, or delete it"
		}
		return fmt.Sprintf("it %s (%s in a row), and restarts in %s",
			p.GetLastExit(), units.Count(p.GetFailures(), "failure"), units.Seconds(wait)), change
	}
	if s.members.ShownState(p) == pb.PlacementState_PLACEMENT_STATE_STARTING {
		now = "it " + cmp.Or(r.GetDetail(), "is starting")
		if p.GetFailures() > 0 {
			now += "; last time it " + p.GetLastExit()
		}
		return now, fmt.Sprintf("it counts as running once it has proved ok; "+
			"`sublet logs %s` shows what its setup and command print, though not its ready check", s.Doc.Label(p))
	}
	return s.explainStay(unit)
}

// left is how long until a member has been silent for this long.
func (s *Explainer) left(member string, patience time.Duration) string {
	return units.Seconds(max(patience-s.members.Silence(member), 0))
}

func (s *Explainer) explainWait(who string, unit fleet.Unit) (now, change string) {
	if awaited := s.work.Programs.Awaited(unit); awaited != "" {
		return who + " waits, since " + awaited, "its anchor having that replica, at rest"
	}
	why, remedy := s.whyNowhere(unit)
	work := s.Doc.Program(unit.Head())
	if _, room := s.view.Choices(unit).Best(); !room && s.Doc.Members.Len() > 0 {
		if s.view.NeverFits(work, s.Doc.Task(unit.Head()), s.Doc.Specs.Get(work.GetSpec()), s.Doc.Members.All()) != "" {
			return who + " waits for a member, and can never fit the present ones: " + why, remedy
		}
		return who + " waits for a member, and none has room now: " + why, remedy
	}
	return who + " waits for a member: " + why, remedy
}

// whyNowhere says why a unit has no member to go to.
func (s *Explainer) whyNowhere(unit fleet.Unit) (why, remedy string) {
	choices := s.view.Choices(unit)
	if best, ok := choices.Best(); ok {
		if left, outcome := s.placements.Backoff.Target(unit.Head(), best.Member); left > 0 {
			return fmt.Sprintf("its last move to %s failed (%s)", best.Member, outcome),
				"the next try, in " + units.Seconds(left)
		}
		return "it is in line for " + best.Member, "the moves ahead of it ending"
	}
	switch bound, how := s.view.Bound(unit); {
	case bound == "":
		why, remedy = choices.WhyNone(", or add a member")
	case bound == unit.Head().GetMember():
		return "it is " + how, "run `sublet unpin " + unit.Head().GetProgram() + "`"
	case len(choices) == 0:
		why, remedy = "it is "+how+", and there is no such member", "add that member, or let it go elsewhere"
	default:
		why, remedy = choices.WhyNone(", or let it go elsewhere")
		why = "it is " + how + ", and " + why
	}
	if len(unit) > 1 {
		why += " (" + strings.Join(unit.Programs(), " and ") + " go together)"
	}
	return why, remedy
}

func (s *Explainer) explainLost(p *pb.Placement, unit fleet.Unit) (now, change string) {
	member := p.GetMember()
	now = fmt.Sprintf("%s has been silent for %s; the guest may still be running there",
		member, units.Seconds(s.members.Silence(member)))
	if exempt := s.Doc.Rooted(unit); exempt != "" && s.Doc.IsMember(member) && s.Doc.Task(p) == nil {
		return now + ", and " + exempt + " never moves", member + " returning"
	}
	if left := s.members.Patience(member, unit) - s.members.Silence(member); left > 0 {
		return now, fmt.Sprintf("%s returning; or in %s it is placed anew, and %s",
			member, units.Seconds(left), s.placements.Origin(p))
	}
	why, remedy := s.whyNowhere(unit)
	return now + ", and it cannot be placed anew: " + why, member + " returning, or " + remedy
}

func (s *Explainer) explainForced(p *pb.Placement, unit fleet.Unit, cause string) (now, change string) {
	now = "it should leave " + p.GetMember() + " (" + cause + "), but "
	if p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		now = "it waits, stopped, with its files kept (" + cause + "): "
	}
	why, change := s.whyNowhere(unit)
	if rooted := s.Doc.Rooted(unit); rooted != "" {
		why, change = rooted+" never moves", s.freeing(unit)
	}
	if s.Doc.Members.Get(p.GetMember()).GetDraining() {
		change += "; `sublet uncordon " + p.GetMember() + "` resumes it where it is"
	}
	return now + why, change
}

// freeing says what would let a unit move.
func (s *Explainer) freeing(unit fleet.Unit) string {
	program := s.Doc.Program(unit.Head())
	switch rooted := s.Doc.Rooted(unit); {
	case program.GetLockstep():
		return "`sublet sched` shows any proposal, and `sublet reform " + program.GetName() + "` carries it out"
	case program.GetEverywhere():
		return "require and avoid in its file choose its members"
	case s.Doc.Task(unit.Head()) != nil && program.GetPin() == "":
		return "a drain of its member, or `sublet move`, unless it has migrate: never"
	case rooted != "":
		return "set migrate of " + rooted + " to state or fresh, and apply it again"
	case program.GetPin() != "":
		return "run `sublet unpin " + program.GetName() + "`, or pin it elsewhere"
	}
	return "the rebalancer weighs it again once that has passed"
}

func (s *Explainer) explainStay(unit fleet.Unit) (now, change string) {
	settings, head := s.Doc.Settings(), unit.Head()
	if exempt := s.view.Exempt(unit); exempt != "" {
		return "it stays: " + exempt, s.freeing(unit)
	}
	if settings.Paused {
		return "it stays: the rebalancer is paused", "run `sublet settings set paused=false`, or `sublet move`"
	}
	for _, note := range s.rebalancer.Notes {
		if note.GetKeyspace() == head.GetKeyspace() && note.GetName() == s.Doc.Label(head) {
			return "it is about to move: " + note.GetText(),
				fmt.Sprintf("it stays if the gain falls to %s or less", reason.Percent(settings.Improve))
		}
	}
	option := s.view.Weigh(unit)
	if option.To.Member == "" {
		if _, ok := s.view.Choices(unit).Best(); ok {
			return "it stays: every other member that fits has one of its replicas, or has not reported its load", "add a member"
		}
		why, remedy := s.whyNowhere(unit)
		return "it stays, with nowhere else to go: " + why, remedy
	}
	return fmt.Sprintf("it stays: %s, and a move needs more than %s", option, reason.Percent(settings.Improve)),
		fmt.Sprintf("another member scoring above %.2f for %s, as when the owner of %s returns; or `sublet move %s %s`",
			option.From.Score*(1+settings.Improve), units.Duration(settings.Hold), head.GetMember(), s.Doc.Label(head),
			option.To.Member)
}
