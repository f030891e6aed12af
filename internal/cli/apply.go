package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func applyCommand() *cobra.Command {
	var paths []string
	var opts client.ApplyOptions
	var file *client.File
	cmd := workCommand("apply -f FILE", "Create or change programs, or submit tasks, from a YAML or JSON file", func(ctx context.Context, s *session) error {
		bar := s.progressBar()
		opts.Ship.Progress = bar.shipping
		applied, err := s.ApplyFile(ctx, file, opts)
		if bar.clear(); err != nil {
			return err
		}
		reply := &pb.WriteReply{Effects: mapped(applied, func(a client.Applied) *pb.Effect { return a.Effect })}
		err = s.result(reply, func(out *page) {
			for _, a := range applied {
				out.line("%s", describeApplied(a, s.Keyspace(), opts.DryRun))
			}
		})
		return cmp.Or(err, s.followUp(ctx, applied, opts.DryRun))
	})
	cmd.Example = "  sublet apply -f examples/redis.yaml"
	cmd.Flags().StringArrayVarP(&paths, "file", "f", nil, "the `FILE` to apply, or - for standard input")
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "say what would change, and change nothing")
	shipLimitFlag(cmd.Flags(), &opts.Ship.Limit)
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) > 0:
			return Usage("name the file with -f, as in `sublet apply -f %s`", words.Quoted(args[0]))
		case len(paths) != 1:
			return Usage("apply takes one -f FILE; a file may hold several definitions, with --- between them")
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
func (s *session) followUp(ctx context.Context, applied []client.Applied, dryRun bool) error {
	var submitted, updated []string
	for i, a := range applied {
		if a.Shipment != nil && !slices.ContainsFunc(applied[:i], func(earlier client.Applied) bool { return earlier.Shipment == a.Shipment }) {
			s.warnOfShipment(a.Shipment)
		}
		for _, step := range a.Definition.GetRecipe().GetSteps() {
			if a.Shipment != nil {
				s.warnOfDirectives(a.Shipment.Dir, step.GetCommand())
			}
		}
		own := a.Definition.GetProgram().GetKeyspace() == s.Keyspace()
		if own && a.GetResult() == "updated" && a.Shipment != nil && a.Definition.GetPool() == nil && !dryRun {
			updated = append(updated, a.GetName())
		}
		if a.GetNote() != "" {
			s.remark("warning: %s: %s", a.GetName(), a.GetNote())
		}
		if def := a.Definition; def.GetTask() != nil && !dryRun && len(def.GetSpec().GetSetup()) == 0 && own {
			submitted = append(submitted, a.GetName())
		}
	}
	s.warnOfKept(ctx, updated)
	return s.confirmStart(ctx, submitted...)
}

func describeApplied(a client.Applied, ownKeyspace string, dryRun bool) string {
	result, what := a.GetResult(), words.Needs(a.Definition.GetSpec().GetNeeds())
	if keyspace := a.Definition.GetProgram().GetKeyspace(); keyspace != ownKeyspace && keyspace != "" {
		result += " in keyspace " + keyspace
	}
	if account := a.Definition.GetAccount(); account != nil {
		what = "an account of " + units.Count(account.GetShares(), "share") + " and " + units.Count(len(account.GetUsers()), "user")
	}
	if pool := a.Definition.GetPool(); pool != nil {
		what = fmt.Sprintf("up to %s for %s, each of %s", units.Count(pool.GetMax(), "runner"), pool.GetRepository(), what)
	}
	if dryRun {
		result = "would be " + result
	}
	if a.Shipment != nil {
		what += "; " + describeShipment(a.Shipment, dryRun)
	}
	return a.GetName() + " " + result + " (" + what + ")"
}

func describeShipment(s *client.Shipment, dryRun bool) string {
	text := "ships " + units.Count(s.Files, "file") + " of " + units.Size(s.Bytes)
	if !dryRun {
		text += ", " + units.Size(s.SentBytes) + " sent"
	}
	if len(s.Skipped) > 0 {
		text += ", without " + some(s.Skipped)
	}
	return text
}

func (p printer) warnOfShipment(s *client.Shipment) {
	if len(s.Outward) > 0 {
		p.remark("sublet: warning: a link that leads out of the directory is shipped without what it leads to, "+
			"and may dangle on a member: %s", some(mapped(s.Outward, func(name string) string {
			to, _ := os.Readlink(filepath.Join(s.Dir, name)) // Its name is enough.
			return name + " -> " + to
		})))
	}
	if s.GitErr != nil {
		p.remark("sublet: warning: cannot ask git what it tracks, so all that .gitignore names is left out: %v", s.GitErr)
	}
}

// warnOfKept stays for a moment to hear whether an update has met files that the program had changed.
// Of a replica that takes longer, `show`, `why` and the events tell.
func (s *session) warnOfKept(ctx context.Context, names []string) {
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
				s.remark("sublet: warning: %s/%d %s", name, p.GetIndex(), words.Kept(p.GetKeptFiles()))
			}
		}
	}
}

func updating(p *pb.PlacementView) bool {
	return p.GetDirectory() != "" && (!p.GetCurrent() || p.GetState() == pb.PlacementState_PLACEMENT_STATE_STARTING)
}

func deleteCommand() *cobra.Command {
	var detach bool
	cmd := workCommand("delete NAME…", "Stop programs or tasks, and remove their directories, outputs and results; or remove pools and accounts", func(ctx context.Context, s *session) error {
		reply, err := s.Delete(ctx, s.args...)
		for _, effect := range reply.GetEffects() {
			if detach || effect.GetResult() != "deleting" {
				continue
			}
			gone, err := s.AwaitDeleted(ctx, effect.GetName())
			if err != nil {
				return err
			}
			if gone {
				effect.Result = "deleted"
			} else {
				effect.Note = "(its member is down, so it goes when its lease has run out)"
			}
		}
		return s.effects(reply, err)
	})
	cmd.Flags().BoolVar(&detach, "detach", false, "do not wait for them to stop")
	return cmd
}
