package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const membersInPs = 6

func psCommand() *cobra.Command {
	var opts client.WorkOptions
	cmd := workCommand("ps", "List work, and where it runs", func(ctx context.Context, s *session) error {
		work, err := s.Work(ctx, opts)
		if err != nil {
			return err
		}
		if len(work) == 0 && !s.json {
			s.remark("nothing is running; start something with `sublet run -- COMMAND`, or see what has ended with --all")
			return nil
		}
		return s.result(jsonList(work), func(out *page) {
			rows := heading("KEYSPACE|NAME|KIND|STATE|RUNNING|WHERE|PROGRESS")
			for _, w := range work {
				running, where := whereabouts(w.GetPlacements())
				if s := w.GetSummary(); s != nil {
					running = fmt.Sprintf("%d/%d", s.GetRunning(), s.GetTotal())
				}
				rows = append(rows, []string{w.GetKeyspace(), w.GetName(), w.GetKind(), stateOf(w), running, where, words.Progress(w.GetSummary())})
			}
			if !slices.ContainsFunc(rows[1:], func(row []string) bool { return row[len(row)-1] != "" }) {
				rows = mapped(rows, func(row []string) []string { return row[:len(row)-1] })
			}
			if !opts.All {
				rows = mapped(rows, func(row []string) []string { return row[1:] })
			}
			out.table("", rows...)
		})
	})
	cmd.Flags().BoolVarP(&opts.All, "all", "a", false, "include tasks that have ended, and every keyspace that you may see")
	return cmd
}

// stateOf adds the stage of a task of which nothing runs.
func stateOf(w *pb.WorkView) string {
	if s := w.GetSummary(); s.GetQueueStage() != "" && s.GetRunning() == 0 {
		return s.GetWords() + " (" + s.GetQueueStage() + ")"
	}
	return cmp.Or(w.GetSummary().GetWords(), w.GetState())
}

func whereabouts(placements []*pb.PlacementView) (running, where string) {
	var count int
	var places []string
	for _, p := range placements {
		if p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING {
			count++
		}
		place := p.GetMember()
		if len(p.GetPorts()) > 0 {
			place += ":" + number(p.GetPorts()[0])
		}
		if len(p.GetGpus()) > 0 {
			place += " GPU " + strings.Join(mapped(p.GetGpus(), number), "+")
		}
		if p.GetState() == pb.PlacementState_PLACEMENT_STATE_PARKED {
			place += " (parked)"
		}
		if p.GetMove() != "" {
			place += " (moving)"
		}
		if place != "" && !slices.Contains(places, place) {
			places = append(places, place)
		}
	}
	if len(places) > membersInPs {
		places = append(places[:membersInPs], fmt.Sprintf("and %d more", len(places)-membersInPs))
	}
	return fmt.Sprintf("%d/%d", count, len(placements)), strings.Join(places, ", ")
}

func showCommand() *cobra.Command {
	return workCommand("show NAME", "Describe a program or task, and its placements", func(ctx context.Context, s *session) error {
		work, err := s.Show(ctx, s.args[0])
		if err != nil {
			return err
		}
		if err := s.AddItems(ctx, work); err != nil {
			s.remark("warning: its subtasks' items are left out: %v", err)
		}
		return s.result(work, func(out *page) {
			if work.GetTask() != nil {
				showTask(out, work)
			} else {
				showProgram(out, work)
			}
			for _, p := range work.GetPlacements() {
				if kept := p.GetKeptFiles(); len(kept) > 0 {
					out.line("index %d %s", p.GetIndex(), words.Kept(kept))
				}
				if open := p.GetSnapshot().GetOpenFiles(); len(open) > 0 {
					out.line("index %d had half-written files open for writing, so its snapshot has their earlier versions: %s", p.GetIndex(), strings.Join(open, ", "))
				}
			}
			showLosses(out, work)
		})
	})
}

func showProgram(out *page, work *pb.WorkDetail) {
	out.line("%s is a %s, and is %s", work.GetName(), work.GetKind(), work.GetState())
	out.table("  ", definitionRows(work.GetProgram(), work.GetSpec())...)
	if len(work.GetPlacements()) > 0 {
		out.line("")
		out.table("", placementRows(work.GetPlacements())...)
	}
}

func definitionRows(p *pb.Program, s *pb.Spec) [][]string {
	replicas, ready, migrate := number(p.GetReplicas()), "after staying up for a second", fleet.Word(s.GetMigrate())
	if p.GetEverywhere() {
		replicas = "everywhere"
	}
	if check := s.GetReady(); check != nil && check.Port != nil {
		ready = fmt.Sprintf("when port %d accepts connections", check.GetPort())
	} else if check != nil {
		ready = "when this succeeds: " + words.Command(check.GetCommand())
	}
	if every := s.GetSnapshotEvery().AsDuration(); every > 0 && fleet.Carries(s.GetMigrate()) {
		migrate += ", with a snapshot every " + units.Duration(every)
	}
	if s.GetMigrate() == pb.Migrate_MIGRATE_PROCESS {
		migrate += "; its fallback is to " + fleet.Word(max(s.GetFallback(), pb.Fallback_FALLBACK_STAY))
	}
	yes := map[bool]string{true: "yes"}
	rows := [][]string{
		{"command", words.Command(s.GetCommand())},
		{"setup", words.Command(s.GetSetup())},
		{"env", words.Command(mapped(slices.Sorted(maps.Keys(s.GetEnv())), func(name string) string { return name + "=" + s.GetEnv()[name] }))},
		{"secrets", strings.Join(s.GetSecrets(), ", ")},
		{"user", p.GetUser()},
		{"ship", fmt.Sprintf("%.12s", s.GetShip())},
		{"commit", words.Revision(p.GetRevision())},
		{"replicas", replicas},
		{"needs", words.Needs(s.GetNeeds())},
		{"migrate", migrate},
		{"exclusive", yes[s.GetExclusive()]},
		{"ready", ready},
		{"stop", fmt.Sprintf("SIG%s, then %s of grace", s.GetStop().GetSignal(), units.Duration(s.GetStop().GetGrace().AsDuration()))},
		{"priority", number(p.GetPriority())},
		{"pin", p.GetPin()},
		{"colocate_with", p.GetColocateWith()},
		{"feeds", strings.Join(p.GetFeeds(), ", ")},
		{"prefer", strings.Join(p.GetPrefer(), ", ")},
		{"require", strings.Join(p.GetRequire(), ", ")},
		{"avoid", strings.Join(p.GetAvoid(), ", ")},
		{"pack", yes[p.GetPack()]},
		{"created", clock(p.GetCreatedAt())},
	}
	return slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })
}

func placementRows(placements []*pb.PlacementView) [][]string {
	rows := heading("INDEX|MEMBER|STATE|ATTEMPT|PORTS|SNAPSHOT|LAST END")
	for _, p := range placements {
		state, snapshot := fleet.Word(p.GetState()), ""
		if p.GetMove() != "" {
			state += " (in " + p.GetMove() + ")"
		}
		if len(p.GetGpus()) > 0 {
			state += " on GPU " + strings.Join(mapped(p.GetGpus(), number), "+")
		}
		if !p.GetCurrent() {
			state += " (old spec)"
		}
		if s := p.GetSnapshot(); s != nil {
			snapshot = units.Size(s.GetBytes()) + " at " + clock(s.GetTakenAt())
		}
		ports := strings.Join(mapped(p.GetPorts(), number), ",")
		rows = append(rows, []string{number(p.GetIndex()), p.GetMember(), state, number(p.GetAttempt()), ports, snapshot, p.GetLastExit()})
	}
	return rows
}

func whyCommand() *cobra.Command {
	return workCommand("why NAME", "Say why work is where it is or waits, and what would change that", func(ctx context.Context, s *session) error {
		why, err := s.Why(ctx, s.args[0])
		if err != nil {
			return err
		}
		return s.result(why, func(out *page) { explain(out, why) })
	})
}

func explain(out *page, why *pb.Explanation) {
	for _, note := range why.GetNotes() {
		out.line("%s: %s", why.GetName(), note)
	}
	for _, p := range why.GetPlacements() {
		if out.Len() > 0 {
			out.line("")
		}
		name, where := why.GetName(), ""
		if p.GetIndex() > 0 || len(why.GetPlacements()) > 1 {
			name += "/" + number(p.GetIndex())
		}
		if p.GetMember() != "" {
			where = " on " + p.GetMember()
		}
		out.line("%s is %s%s", name, fleet.Word(p.GetState()), where)
		rows := [][]string{{"why there:", p.GetReason()}, {"now:", p.GetNow()}, {"to change that:", p.GetChange()}}
		out.table("  ", slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })...)
		if len(p.GetCandidates()) > 0 {
			out.line("")
			out.table("  ", candidateRows(p)...)
		}
	}
}

func candidateRows(p *pb.PlacementExplanation) [][]string {
	terms := []string{"perf", "load", "mem", "spread", "rtt", "prefer", "sticky", "owner"}
	rows := heading("MEMBER|SCORE|" + strings.ToUpper(strings.Join(terms, "|")) + "|FITS")
	for _, c := range p.GetCandidates() {
		row, fits := []string{c.GetMember(), fmt.Sprintf("%.2f", c.GetScore())}, "yes"
		for _, term := range terms {
			row = append(row, fmt.Sprintf("%.2f", c.GetTerms()[term]))
		}
		if c.GetRefusal() != "" {
			fits = "no: it " + c.GetRefusal()
		} else if c.GetMember() == p.GetMember() {
			fits = "it is here"
		}
		rows = append(rows, append(row, fits))
	}
	return rows
}
