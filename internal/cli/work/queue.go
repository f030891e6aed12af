package work

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func queueCommand() *cobra.Command {
	cmd := cli.Command("queue", "List waiting tasks in order, with why and when each may start",
		func(ctx context.Context, s *cli.Session) error {
			view, err := s.Queue(ctx)
			if err != nil {
				return err
			}
			for _, warning := range view.GetWarnings() {
				defer s.Remark("%s", warning)
			}
			if len(view.GetTasks()) == 0 && !s.JSON {
				s.Remark("no task is waiting")
				return nil
			}
			if view.GetUnlisted() > 0 {
				defer s.Remark("%s further down not listed", units.Count(view.GetUnlisted(), "task"))
			}
			return s.Result(cli.JSONList(view.GetTasks()), func(out *cli.Page) {
				out.List("#|NAME|USER|STAGE|WAITING|PRIORITY|PRECEDENCE|STARTS|NOTE", cli.Map(view.GetTasks(), queueRow))
			})
		})
	cmd.Long = cmd.Short + ".\n\nA lower priority goes first, and then a higher precedence, " +
		"which is in hours of head start. A start is estimated from how long each user's tasks have lately taken."
	return cmd
}

func queueRow(t *pb.QueuedTask) []string {
	var position, precedence string
	if t.GetPosition() > 0 {
		factors := cli.Map(t.GetFactors(),
			func(f *pb.Factor) string { return fmt.Sprintf("%s %.2f", f.GetPlugin(), f.GetHours()) })
		position, precedence = cli.Number(t.GetPosition()),
			strings.TrimSuffix(fmt.Sprintf("%.2f = %s", t.GetPrecedence(), strings.Join(factors, " + ")), " = ")
	}
	starts := words.Start(t.GetEstimatedStart(), time.Now())
	note := t.GetWhy()
	if len(t.GetReserved()) > 0 {
		note = "has reserved " + strings.Join(t.GetReserved(), ", ")
	}
	return []string{
		position, cmp.Or(t.GetName(), "(private)"), strings.TrimSuffix(t.GetUser()+"/"+t.GetAccount(), "/"), t.GetStage(),
		cli.Number(t.GetWaiting()), cli.Number(t.GetPriority()), precedence, starts, note,
	}
}
