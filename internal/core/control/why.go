package control

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxCandidates = 12

// Why explains a program or task by asking the rules that decide for it.
func (s *State) Why(req *pb.NameRequest) (*pb.Explanation, error) {
	if t, index, placements, err := s.findSubtasks(req.GetKeyspace(), req.GetName()); err != nil {
		return nil, err
	} else if t != nil {
		return s.whyTask(t, index, placements), nil
	}
	program, replicas, err := s.findReplicas(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	return s.explainAll(&pb.Explanation{Name: program.GetName(), Notes: s.programNotes(program)}, replicas), nil
}

func (s *State) explainAll(why *pb.Explanation, replicas []*pb.Placement) *pb.Explanation {
	if len(replicas) > detailedRows {
		why.Notes = append(why.Notes, fmt.Sprintf("these are its first %d placements; ask about another as %s/INDEX", detailedRows, why.GetName()))
		replicas = replicas[:detailedRows]
	}
	for _, p := range replicas {
		unit := s.doc.UnitOf(p)
		e := &pb.PlacementExplanation{Index: p.GetIndex(), Member: p.GetMember(), State: s.shownState(p), Reason: p.GetReason()}
		e.Now, e.Change = s.explain(p, unit)
		if kept := p.GetDirectory().GetKeptFiles(); len(kept) > 0 {
			why.Notes = append(why.Notes, fmt.Sprint("index ", p.GetIndex(), " ", words.Kept(kept)))
		}
		why.Notes = slices.Concat(why.Notes, s.processNotes(p), s.lossNotes(p))
		if p.GetMove() == "" && !s.doc.Program(p).GetEverywhere() {
			e.Candidates = candidates(s.shownRanking(unit), p.GetMember())
		}
		why.Placements = append(why.Placements, e)
	}
	return why
}

// shownRanking also rules out the member that a unit has to leave. Fits asks of that one only whether it has room.
func (s *State) shownRanking(unit fleet.Unit) sched.Ranking {
	ranking, here := s.view.Rank(s.view.Demand(unit)), unit.Head().GetMember()
	if i := slices.IndexFunc(ranking, func(c sched.Candidate) bool { return c.Member == here }); i >= 0 {
		if cause, _ := s.compulsion(unit); cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED {
			ranking[i].Refusal = cmp.Or(ranking[i].Refusal, sched.Closed(s.doc.Members.Get(here)))
		}
	}
	return ranking
}

func candidates(ranking sched.Ranking, here string) []*pb.Candidate {
	var list []*pb.Candidate
	for i, c := range ranking {
		if i >= maxCandidates && c.Member != here {
			continue
		}
		row := &pb.Candidate{Member: c.Member, Score: c.Score, Terms: c.Terms.Map()}
		if c.Refusal != nil {
			row.Refusal = c.Refusal.Detail
		}
		list = append(list, row)
	}
	return list
}

// compared keeps few candidates, since each of a move's events holds them.
func compared(ranking sched.Ranking, move *pb.Move) []*pb.Candidate {
	const others = 2
	rest := ranking.Without(move.GetFrom()).Without(move.GetTo())
	list := candidates(slices.Concat(ranking.Only(move.GetFrom()), ranking.Only(move.GetTo()), rest[:min(len(rest), others)]), "")
	for _, c := range list {
		c.Refusal = clip(c.GetRefusal())
	}
	return list
}

func (s *State) programNotes(program *pb.Program) []string {
	var notes []string
	covered, outdated := fleet.Set{}, 0
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		if covered.Add(p.GetMember()); p.GetSpec() != program.GetSpec() && !fleet.Retired(p) {
			outdated++
		}
	}
	if outdated > 0 {
		note := fmt.Sprintf("its new spec has yet to reach %s", units.Count(outdated, "replica"))
		if p := s.unproved(program); p != nil {
			note += "; the roll-out waits for " + s.doc.Label(p) + " to prove ok"
		}
		notes = append(notes, note)
	}
	switch {
	case program.GetDeleting():
	case program.GetReplicas() == 0:
		notes = append(notes, "it has replicas: 0; raise that and apply it again")
	case program.GetEverywhere():
		for _, c := range s.view.Rank(s.view.Demand(fleet.Unit{newReplica(program, 0)})) {
			if c.Refusal != nil && !covered.Has(c.Member) && len(notes) < detailedRows {
				notes = append(notes, fmt.Sprintf("it is not on %s, which %s", c.Member, c.Refusal.Detail))
			}
		}
	}
	return notes
}

// explain says what a placement is doing or waiting for, and what would change that.
func (s *State) explain(p *pb.Placement, unit fleet.Unit) (now, change string) {
	if p.GetParked() != "" && p.GetMove() == "" && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && s.doc.Up(p.GetMember()) {
		return s.explainParked(p, unit)
	}
	if s.doc.Program(p).GetLockstep() {
		if now, change = s.explainRank(p); now != "" {
			return now, change
		}
	}
	if t := s.doc.Task(p); t != nil {
		if now, change = s.explainRetry(t, p); now != "" {
			return now, change
		}
		if now, change = s.explainSubtask(t, p); now != "" {
			return now, change
		}
	}
	member, r := p.GetMember(), s.reportOf(p)
	switch {
	case p.GetMove() != "":
		return s.explainMove(s.doc.Moves.Get(p.GetMove()))
	case fleet.Retired(p) && member != "" && !s.doc.Up(member):
		return "it is no longer wanted, but " + member + " is down and may still be running it; no successor starts meanwhile",
			fmt.Sprintf("%s returning, or its lease running out in %s", member, units.Seconds(s.leaseRunsOut(member, p)-s.silence(member)))
	case fleet.Retired(p):
		return "it is no longer wanted, and is removed once it has stopped", "nothing; its directory goes with it"
	case member == "":
		return s.explainWait(unit)
	case !s.doc.Up(member):
		return s.explainLost(p, unit)
	}
	if cause, why := s.compulsion(unit); cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED {
		return s.explainForced(p, unit, why)
	}
	if p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING {
		wait, _ := s.backoff.Left(fleet.PlacementID(p))
		change = fmt.Sprintf("read `sublet logs %s`, mend the cause and apply it again", s.doc.Label(p))
		if strings.HasPrefix(p.GetLastExit(), "could not") {
			change = "mend that, and apply it again if its file has changed"
		} else if p.GetLastExit() == "exited with code 0" {
			change = "a program is expected to stay up, and is restarted whatever its exit code; run it in the foreground, or delete it"
		}
		return fmt.Sprintf("it %s (%s in a row), and restarts in %s", p.GetLastExit(), units.Count(p.GetFailures(), "failure"), units.Seconds(wait)), change
	}
	if s.shownState(p) == pb.PlacementState_PLACEMENT_STATE_STARTING {
		now = "it " + cmp.Or(r.GetDetail(), "is starting")
		if p.GetFailures() > 0 {
			now += "; last time it " + p.GetLastExit()
		}
		return now, fmt.Sprintf("it counts as running once it has proved ok; `sublet logs %s` shows what its setup and command print, though not its ready check", s.doc.Label(p))
	}
	return s.explainStay(unit)
}

// left is how long until a member has been silent for this long.
func (s *State) left(member string, patience time.Duration) string {
	return units.Seconds(max(patience-s.silence(member), 0))
}

func (s *State) explainMove(move *pb.Move) (now, change string) {
	now = fmt.Sprintf("it is moving from %s to %s (%s, in its %s step): %s", move.GetFrom(), move.GetTo(), move.GetId(), fleet.Word(move.GetStep()), move.GetWhy())
	if to := move.GetTo(); !s.doc.Up(to) {
		left := s.patience(to, s.legs(move).placements()) - s.silence(to)
		return now + "; " + to + " is down, and may have started it", fmt.Sprintf("%s returning, or a revert in %s", to, units.Seconds(left))
	}
	for _, l := range s.legs(move) {
		if detail := l.target.GetDetail(); detail != "" {
			now += fmt.Sprintf("; on %s, %s %s", move.GetTo(), s.doc.Label(l.placement), detail)
		}
	}
	return now, fmt.Sprintf("its verdict; %s without progress reverts it", units.Duration(s.doc.Settings().MoveTimeout))
}

func (s *State) explainWait(unit fleet.Unit) (now, change string) {
	if awaited := s.awaited(unit); awaited != "" {
		return "it waits, since " + awaited, "its anchor having that replica, at rest"
	}
	why, remedy := s.whyNowhere(unit)
	work := s.doc.Program(unit.Head())
	if _, room := s.choices(unit).Best(); !room && s.doc.Members.Len() > 0 {
		if s.view.NeverFits(work, s.doc.Task(unit.Head()), s.doc.Specs.Get(work.GetSpec()), s.doc.Members.All()) != "" {
			return "it waits for a member, and can never fit the present ones: " + why, remedy
		}
		return "it waits for a member, and none has room now: " + why, remedy
	}
	return "it waits for a member: " + why, remedy
}

// whyNowhere says why a unit has no member to go to.
func (s *State) whyNowhere(unit fleet.Unit) (why, remedy string) {
	choices := s.choices(unit)
	if best, ok := choices.Best(); ok {
		if left, outcome := s.backoff.Target(unit.Head(), best.Member); left > 0 {
			return fmt.Sprintf("its last move to %s failed (%s)", best.Member, outcome), "the next try, in " + units.Seconds(left)
		}
		return "it is in line for " + best.Member, "the moves ahead of it ending"
	}
	why, remedy = choices.WhyNone()
	if bound, how := s.view.Bound(unit); bound != "" {
		switch {
		case bound == unit.Head().GetMember():
			return "it is " + how, "run `sublet unpin " + unit.Head().GetProgram() + "`"
		case len(choices) == 0:
			why, remedy = "there is no such member", "add that member"
		}
		why, remedy = "it is "+how+", and "+why, strings.TrimSuffix(remedy, ", or add a member")+", or let it go elsewhere"
	}
	if len(unit) > 1 {
		why += " (" + strings.Join(unit.Programs(), " and ") + " go together)"
	}
	return why, remedy
}

func (s *State) explainLost(p *pb.Placement, unit fleet.Unit) (now, change string) {
	member := p.GetMember()
	now = fmt.Sprintf("%s has been silent for %s; the guest may still be running there", member, units.Seconds(s.silence(member)))
	if exempt := s.doc.Rooted(unit); exempt != "" && s.isMember(member) && s.doc.Task(p) == nil {
		return now + ", and " + exempt + " never moves", member + " returning"
	}
	if left := s.patience(member, unit) - s.silence(member); left > 0 {
		return now, fmt.Sprintf("%s returning; or in %s it is placed anew, and %s", member, units.Seconds(left), s.origin(p))
	}
	why, remedy := s.whyNowhere(unit)
	return now + ", and it cannot be placed anew: " + why, member + " returning, or " + remedy
}

func (s *State) explainForced(p *pb.Placement, unit fleet.Unit, cause string) (now, change string) {
	now = "it should leave " + p.GetMember() + " (" + cause + "), but "
	if p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		now = "it waits, stopped, with its state kept (" + cause + "): "
	}
	why, change := s.whyNowhere(unit)
	if rooted := s.doc.Rooted(unit); rooted != "" {
		why, change = rooted+" never moves", s.freeing(unit)
	}
	if s.doc.Members.Get(p.GetMember()).GetDraining() {
		change += "; `sublet uncordon " + p.GetMember() + "` resumes it where it is"
	}
	return now + why, change
}

// freeing says what would let a unit move.
func (s *State) freeing(unit fleet.Unit) string {
	program := s.doc.Program(unit.Head())
	switch rooted := s.doc.Rooted(unit); {
	case program.GetLockstep():
		return "`sublet sched` shows any proposal, and `sublet reform " + program.GetName() + "` carries it out"
	case program.GetEverywhere():
		return "require and avoid in its file choose its members"
	case s.doc.Task(unit.Head()) != nil && program.GetPin() == "":
		return "a drain of its member, or `sublet move`, unless it has migrate: never"
	case rooted != "":
		return "set migrate of " + rooted + " to state or fresh, and apply it again"
	case program.GetPin() != "":
		return "run `sublet unpin " + program.GetName() + "`, or pin it elsewhere"
	}
	return "the rebalancer weighs it again once that has passed"
}

func (s *State) explainStay(unit fleet.Unit) (now, change string) {
	settings, head := s.doc.Settings(), unit.Head()
	if exempt := s.view.Exempt(unit); exempt != "" {
		return "it stays: " + exempt, s.freeing(unit)
	}
	if settings.Paused {
		return "it stays: the rebalancer is paused", "run `sublet settings set paused=false`, or `sublet move`"
	}
	for _, note := range s.rebalancer.Notes {
		if note.GetKeyspace() == head.GetKeyspace() && note.GetName() == s.doc.Label(head) {
			return "it is about to move: " + note.GetText(), fmt.Sprintf("it stays if the gain falls to %s or less", percent(settings.Improve))
		}
	}
	option := s.view.Weigh(unit)
	if option.To.Member == "" {
		if _, ok := s.choices(unit).Best(); ok {
			return "it stays: every other member that fits has one of its replicas, or has not reported its load", "add a member"
		}
		why, remedy := s.whyNowhere(unit)
		return "it stays, with nowhere else to go: " + why, remedy
	}
	return fmt.Sprintf("it stays: %s, and a move needs more than %s", option, percent(settings.Improve)),
		fmt.Sprintf("another member scoring above %.2f for %s, as when the owner of %s returns; or `sublet move %s %s`",
			option.From.Score*(1+settings.Improve), units.Duration(settings.Hold), head.GetMember(), s.doc.Label(head), option.To.Member)
}
