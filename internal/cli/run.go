package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func runCommand() *cobra.Command {
	flags := newRunFlags()
	cmd := workCommand("run [flags] -- COMMAND…", "Run a command on an idle machine, with this directory, and bring its files back", func(ctx context.Context, s *session) error {
		s.quiet = flags.quiet
		return s.run(ctx, flags)
	})
	cmd.Long = cmd.Short + ".\n\n" +
		"It ships the current directory, streams the output, and exits with the command's code. Ctrl-C cancels the task; a lost terminal leaves it running.\n" +
		"An array's files go to sublet-out/NAME/INDEX. In COMMAND, ${SUBLET_INDEX} and ${SUBLET_ITEM} are replaced; quote them from your shell."
	cmd.Example = "  sublet run -- python train.py\n  sublet run --cpu 4 --memory 8GiB --time 2h --detach -- ./simulate\n" +
		"  sublet run --array 1-200%8 -- python trial.py --seed '${SUBLET_INDEX}'"
	flags.add(cmd.Flags())
	cmd.Args, cmd.ValidArgsFunction, cmd.DisableFlagsInUseLine = func(_ *cobra.Command, args []string) error { return flags.finish(args) }, nil, true
	return cmd
}

func (s *session) run(ctx context.Context, flags *runFlags) error {
	s.warnOfDirectives(".", flags.def.GetSpec().GetCommand())
	defer s.watchInput("ship it as a file and write `sh -c 'COMMAND < FILE'`, use `--each -` for a subtask a line")()
	shipment, err := s.prepare(ctx, flags)
	if err != nil {
		return err
	}
	attached := s.attach(!flags.detach)
	defer attached.release()
	for _, pattern := range flags.def.GetRecipe().GetOutputs() {
		attached.outputs = append(attached.outputs, path.Clean(pattern))
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	// A Ctrl-C from here on must find out the task's name in order to cancel it.
	reply, err := s.Apply(context.WithoutCancel(ctx), []*pb.Definition{flags.def}, client.ApplyOptions{})
	if err != nil {
		return flagProblem(err)
	}
	effect := reply.GetEffects()[0]
	name := effect.GetName()
	if shipment != nil {
		s.tell("%s %s", name, describeShipment(shipment, false))
		s.warnOfShipment(shipment)
	}
	if effect.GetNote() != "" {
		s.remark("sublet: warning: %s", effect.GetNote())
	}
	if !flags.detach {
		return attached.see(ctx, name, shipment)
	}
	if err := s.result(effect, func(out *page) { out.line("%s", name) }); err != nil || len(flags.def.GetSpec().GetSetup()) > 0 {
		return err
	}
	return s.confirmStart(ctx, name)
}

// prepare stores the directory and the list. The leader is asked meanwhile, so that a refusal does not wait for a long upload.
func (s *session) prepare(ctx context.Context, flags *runFlags) (shipment *client.Shipment, err error) {
	if flags.each != "" {
		if flags.step.Each, err = s.StoreItems(ctx, flags.lines); err != nil {
			return nil, fmt.Errorf("--each: %w", err)
		}
	}
	if flags.noShip {
		return nil, nil
	}
	group, ctx := errgroup.WithContext(ctx)
	shipping, shipped := context.WithCancel(ctx)
	trial := proto.CloneOf(flags.def)
	group.Go(func() error {
		select {
		case <-shipping.Done():
			return nil
		case <-time.After(slowAfter):
			_, err := s.Apply(ctx, []*pb.Definition{trial}, client.ApplyOptions{DryRun: true})
			return flagProblem(err)
		}
	})
	group.Go(func() (err error) {
		defer shipped()
		if shipment, err = s.shipHere(ctx, client.ShipOptions{Limit: flags.shipLimit}); err != nil {
			return fmt.Errorf("%w; --no-ship runs without it", err)
		}
		flags.def.Spec.Ship, flags.def.Spec.ShipDigest = shipment.Manifest, shipment.Digest
		flags.def.Spec.Workdir, flags.def.Program.Revision = shipment.Workdir, shipment.Revision
		return nil
	})
	err = group.Wait()
	return shipment, err
}

// slowAfter is when shipping has taken long enough to be worth a second request.
const slowAfter = 100 * time.Millisecond

// checkShippable keeps a whole home directory, with its keys, off other people's machines.
func checkShippable() error {
	here, err := os.Stat(".")
	if err != nil {
		return err
	}
	home, _ := os.UserHomeDir() // Then it is not this one.
	if _, err := os.Stat(filepath.Join(home, ".ssh")); err != nil {
		home = ""
	}
	for _, dir := range []string{home, "/"} {
		if info, err := os.Stat(dir); err == nil && os.SameFile(here, info) {
			return fmt.Errorf("this would ship all of %s, its keys included; go to the project's own directory", dir)
		}
	}
	return nil
}

// startWithin is how long a submission waits to hear that its command exists.
const startWithin = 3 * time.Second

// confirmStart reports a task that could not start. One that has to wait for room is not waited for.
func (s *session) confirmStart(ctx context.Context, names ...string) error {
	ctx, cancel := context.WithTimeout(ctx, startWithin)
	defer cancel()
	for _, name := range names {
		// It has been submitted, whatever becomes of this look at it.
		task, _ := s.Watch(ctx, name, client.WatchOptions{Until: func(task *pb.WorkView) bool {
			summary := task.GetSummary()
			queued := len(task.GetPlacements()) == 0 || task.GetPlacements()[0].GetMember() == ""
			return summary.GetLaunched() || summary.GetError() != nil || queued
		}})
		if problem := task.GetSummary().GetError(); problem.GetUnrunnable() {
			return errors.New(problem.GetText())
		}
	}
	return nil
}
