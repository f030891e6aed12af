package work

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/slurm/job"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func showCommand() *cobra.Command {
	return cli.WorkCommand("show NAME", "Describe a program or task, and its placements",
		func(ctx context.Context, s *cli.Session) error {
			work, err := s.Show(ctx, s.Args[0])
			if err != nil {
				return err
			}
			if err := s.AddItems(ctx, work); err != nil {
				s.Remark("warning: its subtasks' items are left out: %v", err)
			}
			return s.Result(work, func(out *cli.Page) {
				if work.GetTask() != nil {
					showTask(out, work)
				} else {
					showProgram(out, work)
				}
				for _, p := range work.GetPlacements() {
					if kept := p.GetKeptFiles(); len(kept) > 0 {
						out.Line("index %d %s", p.GetIndex(), words.Kept(kept))
					}
					if open := p.GetSnapshot().GetOpenFiles(); len(open) > 0 {
						out.Line("index %d had half-written files open for writing, so its snapshot has their earlier versions: %s",
							p.GetIndex(), strings.Join(open, ", "))
					}
				}
				showLosses(out, work)
			})
		})
}

func showProgram(out *cli.Page, work *pb.WorkDetail) {
	out.Line("%s is a %s, and is %s", work.GetName(), work.GetKind(), work.GetState())
	out.Table("  ", definitionRows(work.GetProgram(), work.GetSpec())...)
	if len(work.GetPlacements()) > 0 {
		out.Line("")
		out.Table("", placementRows(work.GetPlacements())...)
	}
}

func definitionRows(p *pb.Program, s *pb.Spec) [][]string {
	replicas, ready, migrate := cli.Number(p.GetReplicas()), "after staying up for a second", fleet.Word(s.GetMigrate())
	if p.GetEverywhere() {
		replicas = "everywhere"
	}
	if check := s.GetReady(); check != nil && check.Port != nil {
		ready = fmt.Sprintf("when port %d accepts connections", check.GetPort())
	} else if check != nil {
		ready = "when this succeeds: " + words.Command(check.GetCommand())
	}
	if fleet.MobilityOf(s).Tries() {
		migrate = "process where it can, and otherwise state"
	}
	if every := s.GetSnapshotEvery().AsDuration(); every > 0 && fleet.MobilityOf(s).Carries {
		migrate += ", with a snapshot every " + units.Duration(every)
	}
	if fleet.MobilityOf(s).Insists {
		migrate += "; its fallback is to " + fleet.Word(max(s.GetFallback(), pb.Fallback_FALLBACK_STAY))
	}
	yes := map[bool]string{true: "yes"}
	rows := [][]string{
		{"command", words.Command(s.GetCommand())},
		{"setup", words.Command(s.GetSetup())},
		{"env", envText(s.GetEnv())},
		{"secrets", strings.Join(s.GetSecrets(), ", ")},
		{"user", p.GetUser()},
		{"ship", fmt.Sprintf("%.12s", s.GetShip())},
		{"commit", words.Revision(p.GetRevision())},
		{"replicas", replicas},
		{"needs", words.Needs(s.GetNeeds())},
		{"migrate", migrate},
		{"exclusive", yes[s.GetExclusive()]},
		{"ready", ready},
		{"stop", fmt.Sprintf("SIG%s, then %s of grace",
			s.GetStop().GetSignal(), units.Duration(s.GetStop().GetGrace().AsDuration()))},
		{"priority", cli.Number(p.GetPriority())},
		{"pin", p.GetPin()},
		{"colocate_with", p.GetColocateWith()},
		{"feeds", strings.Join(p.GetFeeds(), ", ")},
		{"prefer", strings.Join(p.GetPrefer(), ", ")},
		{"require", strings.Join(p.GetRequire(), ", ")},
		{"avoid", strings.Join(p.GetAvoid(), ", ")},
		{"pack", yes[p.GetPack()]},
		{"created", cli.Clock(p.GetCreatedAt())},
	}
	return slices.DeleteFunc(append(rows, layerRows(s)...), func(row []string) bool { return row[1] == "" })
}

func layerRows(s *pb.Spec) (rows [][]string) {
	for _, layer := range s.GetLayers() {
		var about []string
		name := shipping.NameOf(layer)
		switch {
		case layer.GetKind() == fleet.ImageLayer:
			name = layer.GetOrigin()
		case layer.GetKind() != fleet.DataLayer:
			about = append(about, layer.GetOrigin())
		case layer.GetOrigin() != layer.GetPath():
			about = append(about, "from "+layer.GetOrigin())
		}
		about = append(about, units.Count(int(layer.GetFiles()), "file")+" of "+units.Size(layer.GetBytes()))
		if layer.GetLibc() != "" {
			about = append(about, "needs glibc "+layer.GetLibc())
		}
		if layer.GetServedBy() != "" {
			about = append(about, "not in the store, served by "+layer.GetServedBy())
		}
		rows = append(rows, []string{fleet.Word(layer.GetKind()), name + " (" + strings.Join(about, ", ") + ")"})
	}
	return append(rows, []string{"entry point", words.Command(s.GetEntryPoint())})
}

func placementRows(placements []*pb.PlacementView) [][]string {
	rows := cli.Heading("INDEX|MEMBER|STATE|ATTEMPT|PORTS|SNAPSHOT|LAST END")
	for _, p := range placements {
		state, snapshot := fleet.Word(p.GetState()), ""
		if p.GetMove() != "" {
			state += " (in " + p.GetMove() + ")"
		}
		if len(p.GetGpus()) > 0 {
			state += " on GPU " + strings.Join(cli.Map(p.GetGpus(), cli.Number), "+")
		}
		if !p.GetCurrent() {
			state += " (old spec)"
		}
		if s := p.GetSnapshot(); s != nil {
			snapshot = units.Size(s.GetBytes()) + " at " + cli.Clock(s.GetTakenAt())
		}
		ports := strings.Join(cli.Map(p.GetPorts(), cli.Number), ",")
		rows = append(rows, []string{
			cli.Number(p.GetIndex()), p.GetMember(), state, cli.Number(p.GetAttempt()), ports, snapshot, p.GetLastExit(),
		})
	}
	return rows
}

// envText leaves out the pages of script that start a job of Slurm's.
func envText(env map[string]string) string {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(env)), func(name string) bool { return name == job.StartVariable })
	return words.Command(cli.Map(names, func(name string) string { return name + "=" + env[name] }))
}
