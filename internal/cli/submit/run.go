package submit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func runCommand() *cobra.Command {
	flags := newRunFlags()
	const short = "Run a command on an idle machine, and bring its files back"
	cmd := cli.WorkCommand("run [flags] -- COMMAND…", short, func(ctx context.Context, s *cli.Session) error {
		s.Quiet = flags.quiet
		if err := cmp.Or(flags.readDirectives(s), flags.runInPlace()); err != nil {
			return err
		}
		return run(ctx, s, flags)
	})
	cmd.Long = cmd.Short + ".\n\n" +
		"It ships the current directory with the active environment, streams the output, and exits with the " +
		"command's code. Ctrl-C cancels the task; a lost terminal leaves it running.\n" +
		"An array's files go to sublet-out/NAME/INDEX. In COMMAND, ${SUBLET_INDEX} and ${SUBLET_ITEM} are replaced; " +
		"quote them from your shell."
	cmd.Example = "  sublet run --gpus 1 --data ~/datasets/cifar -- python train.py\n" +
		"  sublet run --cpu 4 --memory 8GiB --time 2h --detach -- ./simulate\n" +
		"  sublet run --array 1-200%8 -- python trial.py --seed '${SUBLET_INDEX}'"
	flags.add(cmd.Flags())
	cli.Everyday(cmd, "name", "detach", "data", "environment", "image", "array", "each", "grid", "cpu", "memory", "gpus",
		"time", "env", "secret", "interactive", "tty", "forward")
	cmd.Args, cmd.ValidArgsFunction, cmd.DisableFlagsInUseLine =
		func(_ *cobra.Command, args []string) error { return flags.finish(args) }, nil, true
	return cmd
}

func run(ctx context.Context, s *cli.Session, flags *runFlags) error {
	defer flags.watchInput(s.Printer)()
	shipment, layers, err := prepare(ctx, s, flags)
	if err != nil {
		return err
	}
	attached := attach(s, !flags.detach)
	defer attached.release()
	attached.def = flags.def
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
		s.Tell("%s %s", name, shipping.Describe(shipment, false))
		shipping.Warn(s.Printer, shipment)
	}
	if text := shipping.DescribeLayers(flags.def.GetSpec(), layers, false); text != "" {
		s.Tell("%s %s", name, text)
	}
	tellOfServing(s.Printer, name, flags.def.GetSpec(), !flags.detach)
	if effect.GetNote() != "" {
		s.Remark("sublet: warning: %s", effect.GetNote())
	}
	if !flags.detach {
		return attached.see(ctx, name, leftOut{flags.def.GetSpec(), shipment}, layers)
	}
	if flags.returns {
		if err := flags.orderReturn(context.WithoutCancel(ctx), s, name); err != nil {
			return fmt.Errorf("%s runs, but nothing will be brought back: %w; `sublet get %[1]s` fetches its files", name, err)
		}
	}
	if err := s.Result(effect, func(out *cli.Page) { out.Line("%s", name) }); err != nil ||
		len(flags.def.GetSpec().GetSetup()) > 0 {
		return err
	}
	return confirmStart(ctx, s, name)
}

// prepare stores the list, the directory and the layers. The leader is asked meanwhile, so that a refusal does not wait
// for a long upload.
func prepare(ctx context.Context, s *cli.Session, flags *runFlags,
) (shipment *client.Shipment, layers *client.Layers, err error) {
	if flags.each != "" {
		if flags.step.Each, err = s.StoreItems(ctx, flags.lines); err != nil {
			return nil, nil, fmt.Errorf("--each: %w", err)
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	sending, sent := context.WithCancel(ctx)
	trial := spec.WithSomeCommand(flags.def)
	group.Go(func() error {
		select {
		case <-sending.Done():
			return nil
		case <-time.After(slowAfter):
			_, err := s.Apply(ctx, []*pb.Definition{trial}, client.ApplyOptions{DryRun: true})
			return flagProblem(err)
		}
	})
	group.Go(func() (err error) {
		defer sent()
		shipment, layers, err = upload(ctx, s, flags)
		return flagProblem(err)
	})
	err = group.Wait()
	return shipment, layers, err
}

func upload(ctx context.Context, s *cli.Session, flags *runFlags,
) (shipment *client.Shipment, layers *client.Layers, err error) {
	def := flags.def
	if !flags.noShip {
		flags.layers.Ship = "."
	}
	if layers, err = s.FindLayers(ctx, def, flags.layers); err != nil {
		return nil, nil, err
	}
	// What will not come along is told before the wait for what will.
	told := warn(s.Printer, layers.Warnings())
	if !flags.noShip {
		opts := client.ShipOptions{Limit: flags.shipLimit, Layers: def.GetSpec().GetLayers(), Also: flags.also}
		if shipment, err = shipping.Here(ctx, s, opts); err != nil {
			if flags.job == nil {
				err = fmt.Errorf("%w; --no-ship runs without it", err)
			}
			return nil, nil, err
		}
		def.Spec.Ship, def.Spec.ShipDigest = shipment.Manifest, shipment.Digest
		def.Spec.Workdir, def.Program.Revision = shipment.Workdir, shipment.Revision
	}
	bar := shipping.NewBar(s.Printer)
	err = layers.Send(ctx, bar.Draw)
	bar.Clear()
	warn(s.Printer, layers.Warnings()[told:])
	return shipment, layers, err
}

func warn(p cli.Printer, warnings []string) (count int) {
	for _, warning := range warnings {
		p.Remark("sublet: warning: %s", warning)
	}
	return len(warnings)
}

// slowAfter is when shipping has taken long enough to be worth a second request.
const slowAfter = 100 * time.Millisecond

// startWithin is how long a submission waits to hear that its command exists.
const startWithin = 3 * time.Second

// confirmStart reports a task that could not start. One that has to wait for room is not waited for.
func confirmStart(ctx context.Context, s *cli.Session, names ...string) error {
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
