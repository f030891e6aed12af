package submit

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func applyCommand() *cobra.Command {
	var paths []string
	var opts client.ApplyOptions
	var file *client.File
	cmd := cli.WorkCommand("apply -f FILE", "Create or change programs, or submit tasks, from a YAML or JSON file",
		func(ctx context.Context, s *cli.Session) error {
			bar := shipping.NewBar(s.Printer)
			opts.Ship.Progress = bar.Draw
			applied, err := s.ApplyFile(ctx, file, opts)
			if bar.Clear(); err != nil {
				return err
			}
			reply := &pb.WriteReply{Effects: cli.Map(applied, func(a client.Applied) *pb.Effect { return a.Effect })}
			err = s.Result(reply, func(out *cli.Page) {
				for _, a := range applied {
					out.Line("%s", describeApplied(a, s.Keyspace(), opts.DryRun))
				}
			})
			return cmp.Or(err, followUp(ctx, s, applied, opts.DryRun))
		})
	cmd.Example = "  sublet apply -f examples/redis.yaml"
	cmd.Flags().StringArrayVarP(&paths, "file", "f", nil, "the `FILE` to apply, or - for standard input")
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "say what would change, and change nothing")
	shipping.LimitFlag(cmd.Flags(), &opts.Ship.Limit)
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) > 0:
			return cli.Usage("name the file with -f, as in `sublet apply -f %s`", words.Quoted(args[0]))
		case len(paths) != 1:
			return cli.Usage("apply takes one -f FILE; a file may hold several definitions, with --- between them")
		}
		return nil
	}
	// The file is read before the fleet is reached, so its mistakes show without one.
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		if paths[0] == "-" {
			file, err = client.Read(cmd.InOrStdin(), "stdin", ".")
		} else {
			file, err = client.ReadFile(paths[0])
		}
		return err
	}
	return cmd
}

// followUp gives the warnings of an apply, and fails if a task could not start.
func followUp(ctx context.Context, s *cli.Session, applied []client.Applied, dryRun bool) error {
	var submitted, updated []string
	for i, a := range applied {
		if a.Shipment != nil && !slices.ContainsFunc(applied[:i],
			func(earlier client.Applied) bool { return earlier.Shipment == a.Shipment }) {
			shipping.Warn(s.Printer, a.Shipment)
		}
		warn(s.Printer, a.Layers.Warnings())
		tellOfServing(s.Printer, a.GetName(), a.Definition.GetSpec(), false)
		for _, step := range a.Definition.GetRecipe().GetSteps() {
			if a.Shipment != nil {
				warnOfDirectives(s.Printer, a.Shipment.Dir, step.GetCommand())
			}
		}
		own := a.Definition.GetProgram().GetKeyspace() == s.Keyspace()
		if own && a.GetResult() == "updated" && a.Shipment != nil && a.Definition.GetPool() == nil && !dryRun {
			updated = append(updated, a.GetName())
		}
		if a.GetNote() != "" {
			s.Remark("warning: %s: %s", a.GetName(), a.GetNote())
		}
		if def := a.Definition; def.GetTask() != nil && !dryRun && len(def.GetSpec().GetSetup()) == 0 && own {
			submitted = append(submitted, a.GetName())
		}
	}
	warnOfKept(ctx, s, updated)
	return confirmStart(ctx, s, submitted...)
}

func describeApplied(a client.Applied, ownKeyspace string, dryRun bool) string {
	result, what := a.GetResult(), words.Needs(a.Definition.GetSpec().GetNeeds())
	if keyspace := a.Definition.GetProgram().GetKeyspace(); keyspace != ownKeyspace && keyspace != "" {
		result += " in keyspace " + keyspace
	}
	if account := a.Definition.GetAccount(); account != nil {
		what = "an account of " + units.Count(account.GetShares(), "share") + " and " +
			units.Count(len(account.GetUsers()), "user")
	}
	if pool := a.Definition.GetPool(); pool != nil {
		what = fmt.Sprintf("up to %s for %s, each of %s", units.Count(pool.GetMax(), "runner"), pool.GetRepository(), what)
	}
	if dryRun {
		result = "would be " + result
	}
	if a.Shipment != nil {
		what += "; " + shipping.Describe(a.Shipment, dryRun)
	}
	if text := shipping.DescribeLayers(a.Definition.GetSpec(), a.Layers, dryRun); text != "" {
		what += "; " + text
	}
	return a.GetName() + " " + result + " (" + what + ")"
}

// warnOfKept stays for a moment to hear whether an update has met files that the program had changed.
// Of a replica that takes longer, `show`, `why` and the events tell.
func warnOfKept(ctx context.Context, s *cli.Session, names []string) {
	ctx, cancel := context.WithTimeout(ctx, startWithin)
	defer cancel()
	for _, name := range names {
		var placements []*pb.PlacementView
		for ctx.Err() == nil {
			work, err := s.Show(ctx, name)
			if err != nil {
				break // It has been applied, whatever becomes of this look at it.
			}
			if placements = work.GetPlacements(); !slices.ContainsFunc(placements, updating) {
				break
			}
			time.Sleep(slowAfter / 4)
		}
		for _, p := range placements {
			if len(p.GetKeptFiles()) > 0 && !updating(p) {
				s.Remark("sublet: warning: %s/%d %s", name, p.GetIndex(), words.Kept(p.GetKeptFiles()))
			}
		}
	}
}

func updating(p *pb.PlacementView) bool {
	return p.GetDirectory() != "" && (!p.GetCurrent() || p.GetState() == pb.PlacementState_PLACEMENT_STATE_STARTING)
}
