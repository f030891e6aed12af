// Package quota divides the bounds of the document among keyspaces and callers.
package quota

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Bounds refuses or holds back a keyspace that is over its share.
type Bounds struct {
	*commit.Commit

	storeFull, eventBacklog reported
	// advice spares a flood of refusals a search each.
	advice map[[2]string]string
}

// NewBounds has heard of no full store and no backlog.
func NewBounds(c *commit.Commit) *Bounds {
	return &Bounds{Commit: c, advice: map[[2]string]string{}}
}

// A keyspace that is over its share of something that must stay is refused new work. If that is its results or its
// stored files, which work adds to as it runs, its subtasks wait too. Nobody else is told or held.

const (
	// These outlast the pauses between reports, and end a hold whose reporter has died.
	storeReportLasts, eventBacklogLasts = 10 * time.Second, 500 * time.Millisecond
	namedInAdvice                       = 3
)

// reported is a set of keyspaces that holds for a while.
type reported struct {
	keyspaces []string
	until     time.Duration
}

func (r reported) has(keyspace string, now commit.Clock) bool {
	return now.Elapsed < r.until && slices.Contains(r.keyspaces, keyspace)
}

// A measure picks one figure from a holding.
type measure func(fleet.Holding) int

func waiting(h fleet.Holding) int { return h.Waiting }

func unfetched(h fleet.Holding) int { return h.Unfetched }

func expendable(h fleet.Holding) int { return h.Expendable }

func expendableBytes(h fleet.Holding) int { return h.ExpendableBytes }

func definitionBytes(h fleet.Holding) int { return h.DefinitionBytes }

func resultBytes(h fleet.Holding) int { return h.ResultBytes }

// share is how much any keyspace may hold of a bound, once this one holds so much more.
func (s *Bounds) share(of measure, bound int, keyspace string, more int) int {
	own, total := s.Doc.Holdings.Of(keyspace)
	if of(total)+more <= bound {
		return bound
	}
	held := []int{of(own) + more}
	for other, h := range s.Doc.Holdings.All() {
		if other != keyspace {
			held = append(held, of(h))
		}
	}
	return fleet.Share(bound, held)
}

func (s *Bounds) allowance(of measure, bound int, keyspace string) (held, most int) {
	own, total := s.Doc.Holdings.Of(keyspace)
	return of(own), fleet.Allowance(bound, of(total)-of(own))
}

// CheckRoom lets what exists be changed so long as it does not grow, which may be how a keyspace gets smaller.
func (s *Bounds) CheckRoom(defs []*pb.Definition) error {
	tasks, bytes := map[string]int{}, map[string]int{}
	for i, def := range defs {
		if def.GetAccount() != nil {
			continue
		}
		id, keyspace := fleet.ProgramID(def.GetProgram()), def.GetProgram().GetKeyspace()
		grows, old := fleet.DefinitionWeight(def), s.Doc.Pools.Get(id).GetSpec()
		if program := s.Doc.Programs.Get(id); program != nil {
			old = s.Doc.Specs.Get(program.GetSpec())
		}
		var err error
		if old != nil {
			grows -= fleet.DefinitionWeight(&pb.Definition{Spec: old})
		} else {
			err = s.checkNewWork(keyspace)
		}
		if def.GetTask() != nil && err == nil {
			tasks[keyspace]++
			err = s.CheckWaiting(keyspace, tasks[keyspace])
		}
		if grows > 0 && err == nil {
			bytes[keyspace] += grows
			err = s.CheckGrowth(keyspace, bytes[keyspace])
		}
		if err != nil {
			problem := fleet.Refuse(fleet.Conflict, "%v", err)
			problem.Definition = uint32(i)
			return problem
		}
	}
	return nil
}

// CheckWaiting counts an array as one.
func (s *Bounds) CheckWaiting(keyspace string, more int) error {
	own, _ := s.Doc.Holdings.Of(keyspace)
	if most := s.share(waiting, s.Doc.Settings().Caps.Waiting, keyspace, more); own.Waiting+more > most {
		return fmt.Errorf("keyspace %s would have %s yet to end, and its share of cap.waiting is %d; "+
			"wait, cancel some that `sublet ps` lists, or use an array", keyspace,
			units.Count(own.Waiting+more, "task"), most)
	}
	return nil
}

// CheckGrowth says why a keyspace's definitions may not take so many more bytes.
func (s *Bounds) CheckGrowth(keyspace string, bytes int) error {
	if held, most := s.allowance(definitionBytes, s.Doc.Settings().Caps.DefinitionBytes, keyspace); held+bytes > most {
		return fmt.Errorf("the programs and tasks of keyspace %s would take %s to describe, "+
			"and its share of cap.definitions is %s; use arrays for many like commands, or %s",
			keyspace, units.Size(uint64(held+bytes)), units.Size(uint64(most)),
			s.advise(keyspace, "definitions", definitionBytes))
	}
	return nil
}

func (s *Bounds) checkNewWork(keyspace string) error {
	if why, remedy := s.explainFull(keyspace); why != "" {
		return fmt.Errorf("%s; %s", why, remedy)
	}
	own, _ := s.Doc.Holdings.Of(keyspace)
	if most := s.share(unfetched, s.Doc.Settings().Caps.History, keyspace, 0); own.Unfetched > most {
		return fmt.Errorf("keyspace %s has %s whose files were never fetched, and its share of cap.history is %d; %s",
			keyspace, units.Count(own.Unfetched, "ended task"), most, s.advise(keyspace, "history", unfetched))
	}
	return nil
}

func (s *Bounds) resultsFull(keyspace string) bool {
	held, most := s.allowance(resultBytes, s.Doc.Settings().Caps.ResultBytes, keyspace)
	return held > most
}

// HeldBack reports whether a task may start nothing for now. Cleaning up is let through, or a cancel could not end it.
func (s *Bounds) HeldBack(t *pb.Task) bool {
	keyspace := t.GetWork().GetKeyspace()
	return t.GetStage() != fleet.RevertStage &&
		(s.resultsFull(keyspace) || s.storeFull.has(keyspace, s.Now) ||
			s.eventBacklog.has(keyspace, s.Now))
}

// ExplainHeldBack says why a task is held back, and what would change that.
func (s *Bounds) ExplainHeldBack(t *pb.Task) (now, change string) {
	why, remedy := s.explainFull(t.GetWork().GetKeyspace())
	return "it waits, since " + cmp.Or(why, "its keyspace makes events faster than its old ones can be deleted"), remedy
}

func (s *Bounds) explainFull(keyspace string) (why, remedy string) {
	switch held, most := s.allowance(resultBytes, s.Doc.Settings().Caps.ResultBytes, keyspace); {
	case held > most:
		why = fmt.Sprintf("the results of keyspace %s take %s to describe, and its share of cap.results is %s",
			keyspace, units.Size(uint64(held)), units.Size(uint64(most)))
		return why, s.advise(keyspace, "results", resultBytes) + ", or have an admin raise cap.results"
	case s.storeFull.has(keyspace, s.Now):
		why = "the files of keyspace " + keyspace + " fill its share of the store"
		// Only the store knows their sizes.
		return why, s.advise(keyspace, "history", unfetched) + ", which makes room within about half an hour, " +
			"or have an admin raise the cap of the stream OBJ_blobs"
	}
	return "", ""
}

// advise names the tasks that hold most of something, and of equals the oldest. It names work that is under way only if
// deleting all that has ended would free little.
func (s *Bounds) advise(keyspace, what string, of measure) string {
	if text, ok := s.advice[[2]string{keyspace, what}]; ok {
		return text
	}
	var ended, underWay []*fleet.TaskWeight
	freed := 0
	for w := range s.Doc.Holdings.Tasks(keyspace) {
		switch h := w.Holding(); {
		case of(h) == 0:
		case h.Waiting > 0:
			underWay = keepLargest(underWay, w, of)
		default:
			ended, freed = keepLargest(ended, w, of), freed+of(h)
		}
	}
	text := "delete some work that `sublet ps --all` lists"
	if own, _ := s.Doc.Holdings.Of(keyspace); freed > of(own)/8 {
		text = "fetch some with `sublet get NAME`, or delete some, as with " + deleteCommand(ended)
	} else if len(underWay) > 0 {
		text = "delete some that has yet to end, as with " + deleteCommand(underWay)
	}
	s.advice[[2]string{keyspace, what}] = text
	return text
}

func keepLargest(largest []*fleet.TaskWeight, w *fleet.TaskWeight, of measure) []*fleet.TaskWeight {
	at, _ := slices.BinarySearchFunc(largest, w, func(a, b *fleet.TaskWeight) int {
		return cmp.Or(of(b.Holding())-of(a.Holding()), a.EndedAt.Compare(b.EndedAt), cmp.Compare(a.Name, b.Name))
	})
	largest = slices.Insert(largest, at, w)
	return largest[:min(len(largest), namedInAdvice)]
}

func deleteCommand(tasks []*fleet.TaskWeight) string {
	command := "`sublet delete"
	for _, w := range tasks {
		command += " " + w.Name
	}
	return command + "`"
}

// CheckBacklog has the client wait a moment.
func (s *Bounds) CheckBacklog(req proto.Message) error {
	var keyspaces []string
	switch req := req.(type) {
	case *pb.ApplyRequest:
		for _, def := range req.GetDefinitions() {
			keyspaces = append(keyspaces, def.GetProgram().GetKeyspace())
		}
	case interface{ GetKeyspace() string }:
		keyspaces = append(keyspaces, req.GetKeyspace())
	}
	for _, keyspace := range keyspaces {
		if keyspace != "" && s.eventBacklog.has(keyspace, s.Now) {
			return fleet.Refuse(fleet.Busy,
				"keyspace %s makes events faster than its old ones can be deleted; try again", keyspace)
		}
	}
	return nil
}

// NoteStoreFull holds back the keyspaces whose files fill their share of the store.
func (s *Bounds) NoteStoreFull(keyspaces []string) {
	s.storeFull = reported{keyspaces, s.Now.Elapsed + storeReportLasts}
}

// NoteEventBacklog holds back the keyspaces that make events faster than their old ones can be deleted.
func (s *Bounds) NoteEventBacklog(keyspaces []string) {
	s.eventBacklog = reported{keyspaces, s.Now.Elapsed + eventBacklogLasts}
}

// ForgetAdvice is called whenever there may be other tasks to name.
func (s *Bounds) ForgetAdvice() { clear(s.advice) }

// ExpendableShare is how many ended tasks that may go early any keyspace keeps, and how many bytes of them.
func (s *Bounds) ExpendableShare() (tasks, bytes int) {
	caps := s.Doc.Settings().Caps
	// The latest stays, so that whoever follows it sees how it ended.
	return max(s.share(expendable, caps.History, "", 0), 1), s.share(expendableBytes, caps.HistoryBytes, "", 0)
}
