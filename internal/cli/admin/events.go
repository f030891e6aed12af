package admin

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func eventsCommand() *cobra.Command {
	var opts client.EventOptions
	cmd := cli.Command("events", "List what happened, and why", func(ctx context.Context, s *cli.Session) error {
		out := &cli.JSONStream{Printer: s.Printer, Follow: opts.Follow}
		return out.End(s.Events(ctx, opts, func(e *pb.Event) error {
			if s.JSON {
				return out.Add(e)
			}
			return s.Result(nil, func(out *cli.Page) {
				text := e.GetText()
				if e.GetActor() != "" {
					text += " [by " + e.GetActor() + "]"
				}
				out.Line("%5d  %s  %-19s  %s", e.GetNumber(), cli.Clock(e.GetAt()), e.GetKind(), text)
			})
		}))
	})
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false, "keep printing new events; with --json, one a line")
	cmd.Flags().Uint64Var(&opts.After, "after", 0, "start after the event with this `NUMBER`")
	return cmd
}
