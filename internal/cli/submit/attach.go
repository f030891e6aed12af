package submit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/work"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// attachment is a run that stays with its task.
type attachment struct {
	*cli.Session
	def                *pb.Definition
	name               string
	interrupts, others chan os.Signal
	labels             *cli.Labeller
	outputs            []string
	// dropped is set once a piece of output has been missed.
	dropped   bool
	lastWords []byte
	// place and waiting are what has last been said of it, and waitingSince when it was last not waiting.
	place, waiting string
	waitingSince   time.Time
	// toldLost holds, by index, the last attempt whose loss has been told.
	toldLost map[uint32]uint32
}

func attach(s *cli.Session, stays bool) *attachment {
	a := &attachment{
		Session: s, interrupts: make(chan os.Signal, 1), others: make(chan os.Signal, 1), labels: s.Labeller(),
		waitingSince: time.Now(),
	}
	a.toldLost = map[uint32]uint32{}
	if stays {
		signal.Notify(a.interrupts, os.Interrupt)
		// A closed pipe is then an error like any other, and can be explained.
		signal.Notify(a.others, syscall.SIGPIPE)
	}
	return a
}

func (a *attachment) release() {
	signal.Stop(a.interrupts)
	signal.Stop(a.others)
}

// see follows a task to its end. Only Ctrl-C cancels it: anything else that ends this process may be a laptop being
// closed on a three-day run.
func (a *attachment) see(ctx context.Context, name string, left leftOut, layers *client.Layers) error {
	a.name = name
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	console := a.openConsole(watching)
	defer context.AfterFunc(ctx, func() {
		// From here on a second Ctrl-C ends the process.
		if signal.Stop(a.interrupts); len(a.interrupts) == 0 {
			stop()
			return
		}
		a.Remark("sublet: cancelling %s; press Ctrl-C again not to wait for it", name)
		if _, err := a.Cancel(watching, name); err != nil && client.Code(err) != client.Conflict {
			a.Remark("sublet: %v", err)
			stop()
		}
	})()
	go a.serve(watching, layers)
	var task *pb.WorkView
	task, err := a.Watch(watching, name, client.WatchOptions{
		Wake:   console.Typed,
		Output: func(p *pb.LogPiece) error { return a.print(task, p) },
		Until:  func(seen *pb.WorkView) bool { task = seen; a.narrate(seen); return false },
	})
	console.Close()
	if err = cmp.Or(err, a.labels.Flush()); !task.GetSummary().GetEnded() {
		if client.Code(err) == client.NotFound {
			return fmt.Errorf("%s was deleted", name)
		}
		a.Remark("sublet: %s carries on; `sublet logs -f %s` follows it, "+
			"`sublet get %s` fetches its files and `sublet cancel %s` stops it", name, name, name, name)
		if a.def.GetSpec().GetInput() == pb.Input_INPUT_TERMINAL {
			a.Remark("sublet: `sublet attach %s` takes its terminal up again", name)
		}
		return err
	}
	err = a.conclude(watching, task, left.shipment, err)
	if problem := task.GetSummary().GetError(); problem != nil || task.GetSummary().GetFailed() > 0 {
		if hint := left.hint(string(a.lastWords) + "\n" + problem.GetText()); hint != "" {
			a.Remark("sublet: %s", hint)
		}
	}
	return err
}

// serve supplies what the store does not hold. A task that then cannot start would otherwise wait for ever.
func (a *attachment) serve(ctx context.Context, layers *client.Layers) {
	if err := layers.Serve(ctx); err != nil {
		a.Remark("sublet: %v; run it again", err)
		if task, err := a.Progress(ctx, a.name); err == nil && !task.GetSummary().GetLaunched() {
			_, _ = a.Cancel(ctx, a.name) // Then it waits, and says for what.
		}
	}
}

func (a *attachment) print(task *pb.WorkView, p *pb.LogPiece) error {
	a.dropped = a.dropped || p.GetStream() == pb.LogStream_LOG_STREAM_NOTICE
	a.lastWords = append(a.lastWords[max(0, len(a.lastWords)-lastWordsBytes):], p.GetData()...)
	if a.JSON {
		return cli.WriteJSON(a.Stdout, work.PieceJSON(p), "")
	}
	if task.GetSummary().GetSingle() {
		return a.WriteLog(p.GetStream(), p.GetData())
	}
	return a.labels.Print(fmt.Sprint(a.name, "/", p.GetIndex()), p)
}

// waitShownAfter keeps a quick start quiet.
const waitShownAfter = time.Second

// narrate says why nothing is happening, and when a single subtask starts over somewhere.
func (a *attachment) narrate(task *pb.WorkView) {
	summary := task.GetSummary()
	a.tellLosses(task)
	if waiting := summary.GetWaiting(); waiting == "" {
		a.waitingSince = time.Now()
	} else if gist := strings.Map(dropDigits, waiting); gist != a.waiting && time.Since(a.waitingSince) > waitShownAfter {
		a.waiting = gist
		a.Tell("%s: %s", a.name, waiting)
	}
	if !summary.GetSingle() || summary.GetEnded() || len(task.GetPlacements()) == 0 ||
		task.GetPlacements()[0].GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING {
		return
	}
	p := task.GetPlacements()[0]
	place := fmt.Sprintf("%s (attempt %d)", p.GetMember(), p.GetAttempt())
	if place != a.place && p.GetAttempt() > 1 {
		a.Tell("%s now runs on %s", a.name, place)
	}
	a.place = place
}

// tellLosses speaks even under --quiet, since lost work is no routine matter.
func (a *attachment) tellLosses(task *pb.WorkView) {
	for _, p := range task.GetPlacements() {
		for _, i := range p.GetInterruptions() {
			// The end of the last attempt is the task's own, and is told as that.
			last := task.GetSummary().GetEnded() && i.GetAttempt() == p.GetAttempt() ||
				task.GetState() == fleet.Word(fleet.Reverting)
			if i.GetAttempt() > a.toldLost[p.GetIndex()] && (!last || i.GetCause() == pb.Interruption_CAUSE_KILLED) {
				label := fmt.Sprint(a.name, "/", p.GetIndex())
				a.toldLost[p.GetIndex()] = i.GetAttempt()
				a.Remark("sublet: %s: %s", label, words.Interruption(label, i))
			}
		}
	}
}

// dropDigits keeps a figure that drifts from making the same reason news again.
func dropDigits(r rune) rune {
	if r >= '0' && r <= '9' || r == '.' {
		return -1
	}
	return r
}

func (a *attachment) conclude(
	ctx context.Context, task *pb.WorkView, shipment *client.Shipment, errOutput error,
) error {
	var errFiles error
	var made []string
	summary := task.GetSummary()
	if summary.GetSingle() {
		var back client.Fetched
		if back, errFiles = a.BringBack(ctx, a.name, ".", shipment); len(back.Files) > 0 {
			a.Tell("brought back %s (%s): %s",
				units.Count(len(back.Files), "file"), units.Size(back.Bytes), cli.Some(back.Files))
		}
		if made = back.Names; len(back.SetAside) > 0 {
			a.Remark("sublet: %s", cli.SetAside(back))
		}
	} else {
		var fetched []client.Fetched
		fetched, errFiles = a.Get(ctx, a.name, client.OutDir(a.name), client.GetOptions{})
		a.Tell("%s: %s; %s", a.name, words.Counts(summary), work.DescribeFetched(fetched, client.OutDir(a.name)))
		for _, f := range fetched {
			made = append(made, f.Names...)
		}
		if work.TellSetAside(a.Printer, fetched); errFiles == nil {
			work.WarnOfStale(a.Printer, client.OutDir(a.name), fetched)
		}
	}
	if unmatched := definition.Unmatched(a.outputs, made); len(unmatched) > 0 && errFiles == nil &&
		work.ExitOf(task) == 0 {
		a.Remark("sublet: warning: it made or changed nothing that --output %s names; "+
			"`sublet get %s --all` fetches what it did make", cli.Some(unmatched), a.name)
	}
	if errFiles != nil {
		errFiles = fmt.Errorf("cannot bring its files back: %w; `sublet get %s` tries again", errFiles, a.name)
	}
	if a.dropped {
		errOutput = errors.Join(errOutput, errors.New("some of its output was dropped; have it write that much to a file"))
	}
	work.TellConsumed(ctx, a.Session, a.name)
	// A command's own exit code speaks for itself, as it would in a shell.
	if problem := summary.GetError(); problem != nil &&
		(!summary.GetSingle() || !problem.GetExited() || problem.GetExitCode() > 128) {
		a.Remark("sublet: %s", problem.GetText())
	}
	if !summary.GetSingle() && summary.GetFailed() > 0 {
		a.Tell("`sublet retry %s` runs the failures again, and with --ship on the code as it is now", a.name)
	}
	return work.Failing(work.ExitOf(task), errors.Join(errOutput, errFiles), a.Printer)
}
