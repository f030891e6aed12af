package faults

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/usage"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// checks go by what members hold and by what was committed, never by a leader's ledger, so that a mistake there cannot
// hide itself.
type checks struct {
	version, events uint64
	voluntary       []time.Duration
	specs           map[string]*pb.Spec
	// latest is the start of each duty's highest attempt.
	latest map[duty]start
	// finished has the version that recorded each subtask's success.
	finished map[duty]uint64
	// reverted are the targets of moves that were.
	reverted fleet.Set
}

type start struct {
	*run
	attempt uint32
	at      time.Duration
}

func newChecks() checks {
	return checks{
		specs: map[string]*pb.Spec{}, latest: map[duty]start{}, finished: map[duty]uint64{}, reverted: fleet.Set{},
	}
}

func (w *world) checkCommit(changes []fleet.Change) {
	c := &w.checks
	if c.version++; w.store.head().GetVersion() != c.version {
		w.violate("two leaders have written: version %d follows %d", w.store.head().GetVersion(), c.version-1)
	}
	for _, change := range changes {
		switch record := change.Record.(type) {
		case *pb.Spec:
			c.specs[record.GetId()] = record
		case *pb.Outbox:
			for _, e := range record.GetEvents() {
				w.checkEvent(e)
			}
		case *pb.Task:
			w.checkTask(record)
		}
	}
	for _, key := range w.users.accepted {
		if w.store.records[key] == nil && !w.users.dropped.Has(key[strings.LastIndexByte(key, '.')+1:]) {
			w.violate("%s was accepted, and is gone", key)
		}
	}
}

func (w *world) checkEvent(e *pb.Event) {
	c := &w.checks
	if c.events++; e.GetNumber() != c.events {
		w.violate("event %d follows event %d", e.GetNumber(), c.events-1)
	}
	if e.GetKind() != usage.ChargeEvent {
		w.say("event: %s", e.GetText())
	}
	switch move := e.GetMove(); e.GetKind() {
	case "group.reforming":
		// Whoever re-forms a group without a member that is down has chosen not to wait for it.
		for _, m := range w.members {
			if e.GetActor() != "" && stored[*pb.Member](w.store, "member."+m.name).GetState() != pb.MemberState_MEMBER_STATE_UP {
				m.lostAt = w.now
			}
		}
	case "move.reverted":
		w.Reverted++
		c.reverted.Add(move.GetLegs()[0].GetTarget().GetName())
	case "move.started":
		if w.Moves++; move.GetForced() {
			return
		}
		w.Voluntary++
		c.voluntary = append(slices.DeleteFunc(c.voluntary, func(at time.Duration) bool {
			return w.now-at >= time.Minute
		}), w.decidedAt)
		if len(c.voluntary) > w.settings.PerMin {
			w.violate("%s is over the budget: %d voluntary moves in a minute", move.GetId(), len(c.voluntary))
		}
	}
}

// checkBookings counts every guest that an assignment lets run, or that has yet to obey its order to stop.
func (w *world) checkBookings(m *member, assignment *pb.Assignment) {
	var guests, millis uint32
	cards := fleet.Set{}
	for _, order := range assignment.GetOrders() {
		lives := slices.ContainsFunc(m.runs,
			func(r *run) bool { return r.working() && r.dir.name == order.GetDirectory().GetName() })
		if order.GetGoal() == pb.Goal_GOAL_STOP && !lives {
			continue
		}
		guests, millis = guests+1, millis+w.checks.specs[order.GetSpec()].GetNeeds().GetCpuMillis()
		for _, card := range order.GetGpus() {
			if cards.Has(card) {
				w.violate("%s is overbooked: %s goes to two guests", m.name, card)
			}
			cards.Add(card)
		}
	}
	if guests > 1 && float64(millis) > (1-w.settings.Reserve)*float64(m.facts.GetCores())*1000 {
		w.violate("%s is overbooked: %d thousandths of its %d cores go to %d guests",
			m.name, millis, m.facts.GetCores(), guests)
	}
}

func (w *world) checkExclusive() {
	var running []*run
	for _, m := range w.members {
		for _, r := range m.runs {
			if !r.working() || !m.running() || !r.spec.GetExclusive() {
				continue
			}
			for _, other := range running {
				if other.duty == r.duty {
					w.violate("%s is exclusive, and runs on %s and on %s", r.duty, other.dir.member.name, m.name)
				} else if other.duty.work == r.duty.work && other.duty.step != r.duty.step {
					w.violate("%s is exclusive, and runs beside %s", r.duty, other.duty)
				}
			}
			running = append(running, r)
		}
	}
}

// checkFiles holds that a guest starts on its own code and after its setup, and that a live process which was dumped
// carries on, among the very files that it left.
func (w *world) checkFiles(r *run, restored bool) {
	d, last := r.dir, w.checks.latest[r.duty].run
	setUp := d.setUpFor == r.spec.GetId() || r.spec.GetBatch() != nil && d.member.setups.Has(setupFolder(r.spec))
	switch {
	case d.code != r.spec.GetShip() || d.halfUpdated:
		w.violate("%s starts on other code than its own, in %s", r.duty, d.name)
	case len(r.spec.GetSetup()) > 0 && !setUp:
		w.violate("%s starts before its setup has run, in %s", r.duty, d.name)
	case restored && d.dump.at != d.state:
		w.violate("%s is restored in %s among other files than it left", r.duty, d.name)
	case !restored && last != nil && last.dir == d.source && last.dir.dump.current && last.dir.state == d.state &&
		last.spec.GetId() == r.spec.GetId() && !fleet.MobilityOf(r.spec).FallsBack && d.member.boots == d.filledInBoot:
		w.violate("%s was dumped in %s, and starts anew in %s", r.duty, last.dir.name, d.name)
	case !restored && last != nil && last.dir == d.source && last.GetHold().GetKept() && !last.GetEnded() &&
		fleet.MobilityOf(r.spec).Tries() && !d.record.GetWhole():
		w.violate("%s starts anew in %s, and has had no stop signal in %s", r.duty, d.name, last.dir.name)
	}
}

func (w *world) checkStart(r *run, applied *pb.Mark) {
	w.checkTurn(r)
	id := r.duty
	last, finishedIn := w.checks.latest[id], w.checks.finished[id]
	sameSuccess := func(done *run) bool { return done.dir == r.dir && done.GetBootId() == r.GetBootId() }
	switch {
	case r.dir.torn:
		w.violate("%s starts on part of its files, in %s", id, r.dir.name)
	case finishedIn != 0 && (applied.GetVersion() >= finishedIn || r.spec.GetExclusive()),
		slices.ContainsFunc(w.successes, sameSuccess):
		w.violate("%s has finished, and runs again in %s", id, r.dir.name)
	case last.run == nil:
	case r.spec.GetBatch().GetOnce() && (last.dir.torn || !r.dir.state.includes(last.dir.state)):
		w.violate("%s is not idempotent, and does again in %s what it did in %s", id, r.dir.name, last.dir.name)
	case r.GetLaunch().GetAttempt() < last.attempt:
		// Its member has yet to hear that it was given up on.
		return
	case fleet.MobilityOf(r.spec).Carries:
		if owed := w.owed(last); owed != nil && !r.dir.state.includes(owed.state) {
			w.violate("%s starts in %s at save %d, without what it saved in %s up to save %d",
				id, r.dir.name, r.dir.state.saves, owed.name, owed.state.saves)
		}
	}
	w.checks.latest[id] = start{r, r.GetLaunch().GetAttempt(), w.now}
}

// owed is the directory whose state the next start must find. A lost member excuses its own, and a revert the target's.
func (w *world) owed(last start) *directory {
	d := last.dir
	if w.checks.reverted.Has(d.name) {
		d = d.source
	}
	if d == nil || d.torn || d.member.silent() || d.member.lostAt >= last.at {
		return nil
	}
	// A live process that has gone without a dump goes back to its snapshot, whose files it can carry on among.
	lives := func(r *run) bool { return r.dir == d && r.isGuest() && !r.GetEnded() }
	// So does a subtask that names no mode, unless its member knows that it had its stop signal.
	can, signalled := fleet.MobilityOf(last.spec), last.GetSignalledUnix() != 0 && slices.Contains(d.member.runs, last.run)
	needsProcess := can.Insists && !can.FallsBack || can.Tries() && last.spec.GetBatch() != nil && !signalled
	if needsProcess && !d.dump.current && !slices.ContainsFunc(d.member.runs, lives) {
		return nil
	}
	return d
}

// checkRemoval holds that work which is still wanted never loses the last durable copy of its state.
func (w *world) checkRemoval(d *directory) {
	for id, last := range w.checks.latest {
		p := stored[*pb.Placement](w.store, "placement."+id.placement())
		wanted := p != nil && dutyOf(id.work, id.index, w.checks.specs[p.GetSpec()]) == id
		if w.owed(last) != d && last.dir.source != d || !wanted || !fleet.MobilityOf(last.spec).Carries ||
			!d.record.GetWhole() || d.state.saves == 0 {
			continue
		}
		// A rank that had succeeded and waits for its group has its files in its result, as its next start must show.
		if last.GetSucceeded() && p.GetMember() == "" && slices.ContainsFunc(
			slices.Collect(maps.Values(w.kept)), func(k kept) bool { return k.state.includes(d.state) }) {
			continue
		}
		if carried := p.GetDirectory().GetCarriedOver(); carried != "" && w.kept[carried].state.includes(d.state) {
			continue
		}
		if !slices.ContainsFunc(w.members, func(m *member) bool {
			return slices.ContainsFunc(m.directories, func(other *directory) bool {
				return other != d && other.record.GetWhole() && other.state.includes(d.state)
			})
		}) {
			w.violate("%s deletes %s, the last copy of its state", d.member.name, d.name)
		}
	}
}

// unsettled says what keeps the fleet from being at rest with all its work done, or returns "".
func (w *world) unsettled() string {
	if w.active() == nil || len(w.users.open) > 0 {
		return "no leader answers"
	}
	doc, living := w.active().Document(), 0
	if doc.Moves.Len() > 0 {
		return doc.Moves.IDs()[0] + " is under way"
	}
	for _, t := range doc.Tasks.Active() {
		return fmt.Sprintf("%s is %s", fleet.TaskID(t), fleet.Word(t.GetState()))
	}
	for _, program := range doc.Programs.All() {
		if placed := doc.Placed(fleet.ProgramID(program)); placed != int(program.GetReplicas()) {
			return fmt.Sprintf("%s has %d placements", program.GetName(), placed)
		}
	}
	for _, m := range w.members {
		for _, r := range m.living() {
			p := doc.Placements.Get(r.GetLaunch().GetPlacement())
			if living++; p.GetDirectory().GetName() != r.dir.name || p.GetAttempt() != r.GetLaunch().GetAttempt() ||
				p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING {
				return fmt.Sprintf("%s runs on %s, and the document does not say so", r.dir.name, m.name)
			}
		}
	}
	if living != doc.Placements.Len() {
		return fmt.Sprintf("%d of %d placements run", living, doc.Placements.Len())
	}
	w.checkResults(doc)
	return ""
}

// checkResults lets a task fail only for a reason that its user could accept.
func (w *world) checkResults(doc *fleet.Document) {
	for _, t := range doc.Tasks.All() {
		name, text := t.GetWork().GetName(), t.GetError().GetText()
		if t.GetState() != fleet.Succeed && doc.Recipe(t).GetIdempotent() && !w.users.dropped.Has(name) {
			w.violate("%s was accepted, is idempotent, and has not succeeded: %s", name, text)
		}
	}
}
