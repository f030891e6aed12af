package work

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func logsCommand() *cobra.Command {
	var opts client.LogOptions
	var step string
	cmd := cli.WorkCommand("logs NAME", "Print the output of a program or task, across restarts and moves",
		func(ctx context.Context, s *cli.Session) error {
			name, indexes, err := fleet.ParseSelection(s.Args[0])
			if err != nil {
				return err
			}
			work, err := s.Show(ctx, name)
			if err != nil {
				return err
			}
			steps := append([]string{name}, cli.Map(work.GetRecipe().GetSteps(), (*pb.Step).GetName)...)
			if step != "" && !slices.Contains(steps[1:], step) {
				return fmt.Errorf("%s has no step %.80q; %s", name, step, suggest.Hint(step, "steps", steps[1:]))
			}
			out, lines := &cli.JSONStream{Printer: s.Printer, Follow: opts.Follow}, s.Labeller()
			several := work.GetProgram().GetReplicas() > 1 || work.GetProgram().GetEverywhere() ||
				work.GetTask() != nil && !work.GetSummary().GetSingle()
			err = out.End(s.Logs(ctx, s.Args[0], opts, func(p *pb.LogPiece) error {
				own, label := steps[min(int(p.GetStep()), len(steps)-1)], name
				if len(steps) > 2 {
					label = own
				}
				switch {
				case step != "" && own != step:
					return nil
				case s.JSON:
					return out.Add(PieceJSON(p))
				case several && indexes.Len() != 1:
					return lines.Print(fmt.Sprint(label, "/", p.GetIndex()), p)
				}
				return s.WriteLog(p.GetStream(), p.GetData())
			}))
			return cmp.Or(err, lines.Flush())
		})
	cmd.Long = cmd.Short + ".\n\nThe guest's stdout and stderr stay apart. " +
		"With several replicas or subtasks each line says which wrote it; " +
		"NAME/3-7 gives some, and NAME/INDEX one, unmarked."
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false,
		"keep printing new output, until a task ends; with --json, one piece a line")
	cmd.Flags().StringVar(&step, "step", "", "print only this `STEP` of a task")
	return cmd
}

// PieceJSON gives output as text, where the message has bytes.
func PieceJSON(p *pb.LogPiece) cli.Object {
	return cli.Object{
		{"index", p.GetIndex()}, {"attempt", p.GetAttempt()}, {"member", p.GetMember()},
		{"stream", fleet.Word(p.GetStream())},
		{"at", p.GetAt()}, {"text", string(p.GetData())}, {"step", p.GetStep()},
	}
}
