package work

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func retryCommand() *cobra.Command {
	var ship bool
	var opts client.ShipOptions
	change := &pb.Modification{}
	cmd := cli.WorkCommand("retry NAME…", "Run again the subtasks that failed or were cancelled",
		func(ctx context.Context, s *cli.Session) error {
			if ship {
				// A misspelt name does not wait for the upload.
				name, _, _ := strings.Cut(s.Args[0], "/")
				task, err := s.Show(ctx, name)
				if err != nil {
					return err
				}
				opts.Layers = task.GetRecipe().GetSpec().GetLayers()
				for _, step := range task.GetRecipe().GetSteps() {
					opts.Layers = append(opts.Layers, step.GetEnvironment().GetLayers()...)
				}
				shipment, err := shipping.Here(ctx, s, opts)
				if err != nil {
					return err
				}
				s.Tell("the retry %s", shipping.Describe(shipment, false))
				shipping.Warn(s.Printer, shipment)
				change.Code = shipment.Code()
			}
			retry := func(c *client.Client, ctx context.Context, name string) (*pb.WriteReply, error) {
				var warning string
				if !ship {
					bare, _, _ := strings.Cut(name, "/")
					warning = staleCode(ctx, s, bare)
				}
				reply, err := c.RetryWith(ctx, name, change)
				if err == nil && warning != "" {
					s.Remark("sublet: warning: %s", warning)
				}
				if task, _ := s.Show(ctx, name); err == nil && task.GetSpec().GetInput() != pb.Input_INPUT_UNSPECIFIED {
					s.Remark("sublet: the input of %s was not kept; if it reads any, `sublet attach %[1]s` gives it yours", name)
				}
				return reply, err
			}
			if err := requestEach(ctx, s, retry, false); err != nil {
				return err
			}
			s.Tell("`sublet wait` waits for the end, and `sublet get` then fetches the files")
			return nil
		})
	cmd.Long = cmd.Short + ".\n\nThey run the code that was shipped, " +
		"unless --ship sends the current directory in its place. " +
		"Either way they find the files that their last try made.\n" + someSubtasks
	cmd.Example = "  sublet retry train --time 4h --memory 16GiB\n  sublet retry train --ship"
	cmd.Flags().BoolVar(&ship, "ship", false, "run them on the current directory's code")
	shipping.LimitFlag(cmd.Flags(), &opts.Limit)
	modificationFlags(cmd.Flags(), change)
	return cmd
}

// staleCode says how the directory that a task came from has changed, if the user is in it, beneath it or above it.
func staleCode(ctx context.Context, s *cli.Session, name string) string {
	task, errShow := s.Show(ctx, name) // The retry itself says what is wrong with the name.
	here, errHere := os.Getwd()
	spec := task.GetRecipe().GetSpec()
	dir, here := spec.GetWorkdir(), home.Resolve(here)
	related := home.Within(dir, here) || home.Within(here, dir)
	if _, err := os.Stat(dir); err != nil || errShow != nil || errHere != nil || !related {
		return ""
	}
	edited, err := s.Edited(ctx, task, dir)
	if err != nil {
		return fmt.Sprintf("%s runs the code that was shipped, which could not be compared with %s: %v", name, dir, err)
	} else if len(edited) == 0 {
		return ""
	}
	return fmt.Sprintf("%s runs the code that was shipped, and %s has changed since (%s); "+
		"for the new code, `sublet cancel %[1]s` and then, in that directory, `sublet retry %[1]s --ship`", name, dir,
		cli.Some(edited))
}
