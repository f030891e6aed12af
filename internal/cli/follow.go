package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// stream prints records as JSON while they come: one array, or when following, one object a line.
type stream struct {
	printer
	follow bool
	count  int
}

func (s *stream) add(value any) error {
	before := ""
	if s.count++; !s.follow && s.count == 1 {
		before = "["
	} else if !s.follow {
		before = ","
	}
	if _, err := fmt.Fprint(s.stdout, before); err != nil {
		return err
	}
	return writeJSON(s.stdout, value, "")
}

// end takes Ctrl-C as the usual end of following.
func (s *stream) end(err error) error {
	switch {
	case s.follow && errors.Is(err, context.Canceled):
		return nil
	case err != nil || !s.json || s.follow:
		return err
	case s.count == 0:
		_, err = fmt.Fprintln(s.stdout, "[]")
	default:
		_, err = fmt.Fprintln(s.stdout, "]")
	}
	return err
}

func eventsCommand() *cobra.Command {
	var opts client.EventOptions
	cmd := command("events", "List what happened, and why", func(ctx context.Context, s *session) error {
		out := &stream{printer: s.printer, follow: opts.Follow}
		return out.end(s.Events(ctx, opts, func(e *pb.Event) error {
			if s.json {
				return out.add(e)
			}
			return s.result(nil, func(out *page) {
				text := e.GetText()
				if e.GetActor() != "" {
					text += " [by " + e.GetActor() + "]"
				}
				out.line("%5d  %s  %-19s  %s", e.GetNumber(), clock(e.GetAt()), e.GetKind(), text)
			})
		}))
	})
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false, "keep printing new events; with --json, one a line")
	cmd.Flags().Uint64Var(&opts.After, "after", 0, "start after the event with this `NUMBER`")
	return cmd
}

func logsCommand() *cobra.Command {
	var opts client.LogOptions
	var step string
	cmd := workCommand("logs NAME", "Print the output of a program or task, across restarts and moves", func(ctx context.Context, s *session) error {
		name, _, oneIndex := strings.Cut(s.args[0], "/")
		work, err := s.Show(ctx, s.args[0])
		if err != nil {
			return err
		}
		steps := append([]string{name}, mapped(work.GetRecipe().GetSteps(), getName)...)
		if step != "" && !slices.Contains(steps[1:], step) {
			return fmt.Errorf("%s has no step %.80q; %s", name, step, suggest.Hint(step, "steps", steps[1:]))
		}
		out, lines := &stream{printer: s.printer, follow: opts.Follow}, s.labeller()
		several := work.GetProgram().GetReplicas() > 1 || work.GetProgram().GetEverywhere() || work.GetTask() != nil && !work.GetSummary().GetSingle()
		err = out.end(s.Logs(ctx, s.args[0], opts, func(p *pb.LogPiece) error {
			own, label := steps[min(int(p.GetStep()), len(steps)-1)], name
			if len(steps) > 2 {
				label = own
			}
			switch {
			case step != "" && own != step:
				return nil
			case s.json:
				return out.add(pieceJSON(p))
			case several && !oneIndex:
				return lines.print(fmt.Sprint(label, "/", p.GetIndex()), p)
			}
			return s.write(p.GetStream(), p.GetData())
		}))
		return cmp.Or(err, lines.flush())
	})
	cmd.Long = cmd.Short + ".\n\nThe guest's stdout and stderr stay apart. With several replicas or subtasks each line says which wrote it; NAME/INDEX gives one, unmarked."
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false, "keep printing new output, until a task ends; with --json, one piece a line")
	cmd.Flags().StringVar(&step, "step", "", "print only this `STEP` of a task")
	return cmd
}

func pieceJSON(p *pb.LogPiece) object {
	return object{
		{"index", p.GetIndex()}, {"attempt", p.GetAttempt()}, {"member", p.GetMember()}, {"stream", fleet.Word(p.GetStream())},
		{"at", p.GetAt()}, {"text", string(p.GetData())}, {"step", p.GetStep()},
	}
}

func (p printer) write(stream pb.LogStream, data []byte) error {
	w := p.stderr
	if stream == pb.LogStream_LOG_STREAM_STDOUT {
		w = p.stdout
	}
	_, err := w.Write(data)
	return err
}
