package admin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func movesCommand() *cobra.Command {
	return cli.Command("moves", "List moves, oldest first", func(ctx context.Context, s *cli.Session) error {
		moves, err := s.Moves(ctx)
		if err != nil {
			return err
		}
		return s.Result(cli.JSONList(moves), func(out *cli.Page) {
			out.List("MOVE|STARTED|PROGRAMS|FROM|TO|STATE|GAP|SENT|WHY", cli.Map(moves, moveRow))
		})
	})
}

func moveRow(m *pb.Move) []string {
	state, why := fleet.Word(m.GetState()), m.GetWhy()
	var gap, sent string
	if m.GetEndedAt() == nil {
		state += " (" + fleet.Word(m.GetStep()) + ")"
	} else {
		sent = units.Size(m.GetBytes())
	}
	if m.GetState() == pb.MoveState_MOVE_STATE_DONE {
		gap = cli.Millis(m.GetGapMs())
	}
	if m.GetOutcome() != "" {
		why += "; " + m.GetOutcome()
	}
	return []string{
		m.GetId(), cli.Clock(m.GetStartedAt()), strings.Join(m.GetPrograms(), ","), m.GetFrom(), m.GetTo(), state,
		gap, sent, why,
	}
}

func moveCommand() *cobra.Command {
	var detach bool
	cmd := cli.WorkCommand("move NAME MEMBER", "Move work now, and wait for the verdict",
		func(ctx context.Context, s *cli.Session) error {
			reply, err := moveInTurn(ctx, s)
			if err != nil || reply.GetMove() == "" || detach {
				return s.Effects(reply, err)
			}
			s.Remark("%s: moving %s %s", reply.GetMove(), reply.GetEffects()[0].GetName(), reply.GetEffects()[0].GetNote())
			move, err := s.AwaitMove(ctx, reply.GetMove())
			if ctx.Err() != nil {
				s.Remark("%s goes on; `sublet moves` will show its verdict", reply.GetMove())
			}
			if err != nil {
				return err
			}
			done := move.GetState() == pb.MoveState_MOVE_STATE_DONE
			err = s.Result(move, func(out *cli.Page) {
				if done {
					out.Line("%s moved to %s with a gap of %s, and %s sent; `sublet trace %s` shows how",
						strings.Join(move.GetPrograms(), ", "), move.GetTo(), cli.Millis(move.GetGapMs()),
						units.Size(move.GetBytes()), move.GetId())
				}
			})
			if !done {
				return fmt.Errorf("%s was reverted, and the work stays with %s: %s",
					move.GetId(), move.GetFrom(), move.GetOutcome())
			}
			if move.GetOutcome() != "" {
				s.Remark("warning: %s", move.GetOutcome())
			}
			return err
		})
	cmd.Flags().BoolVar(&detach, "detach", false, "do not wait for the verdict")
	return cmd
}

// moveInTurn waits behind the moves that are in the way.
func moveInTurn(ctx context.Context, s *cli.Session) (*pb.WriteReply, error) {
	for first := true; ; first = false {
		reply, err := s.Move(ctx, s.Args[0], s.Args[1])
		if client.Code(err) != client.TryLater {
			return reply, err
		}
		if first {
			s.Remark("%v; waiting for that to end", err)
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func pinCommand() *cobra.Command {
	return cli.WorkCommand("pin NAME MEMBER", "Keep a program on a member, moving it there if need be",
		func(ctx context.Context, s *cli.Session) error {
			return s.Effects(s.Pin(ctx, s.Args[0], s.Args[1]))
		})
}

func unpinCommand() *cobra.Command {
	return cli.WorkCommand("unpin NAME", "Let a program go anywhere again",
		func(ctx context.Context, s *cli.Session) error {
			return s.Effects(s.Unpin(ctx, s.Args[0]))
		})
}

func reformCommand() *cobra.Command {
	return cli.WorkCommand("reform GROUP", "Stop a lockstep group, and start it again on the best set of members",
		func(ctx context.Context, s *cli.Session) error {
			return s.Effects(s.Reform(ctx, s.Args[0]))
		})
}

func schedCommand() *cobra.Command {
	return cli.Command("sched", "Print the rebalancer's current notes and proposals",
		func(ctx context.Context, s *cli.Session) error {
			view, err := s.Sched(ctx)
			if err != nil {
				return err
			}
			return s.Result(view, func(out *cli.Page) {
				out.Line("%s began in the last minute, of a budget of %d",
					units.Count(view.GetMovesLastMinute(), "move"), view.GetPerMin())
				switch {
				case view.GetPaused():
					out.Line("the rebalancer is paused; forced moves still happen")
				case len(view.GetNotes()) == 0:
					out.Line("nothing is worth moving")
				}
				for _, note := range view.GetNotes() {
					out.Line("%s: %s", note.GetName(), note.GetText())
				}
			})
		})
}
