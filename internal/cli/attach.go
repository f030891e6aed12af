package cli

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
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// attachment is a run that stays with its task.
type attachment struct {
	*session
	name               string
	interrupts, others chan os.Signal
	labels             *labeller
	outputs            []string
	// dropped is set once a piece of output has been missed.
	dropped bool
	// place and waiting are what has last been said of it, and waitingSince when it was last not waiting.
	place, waiting string
	waitingSince   time.Time
	// toldLost holds, by index, the last attempt whose loss has been told.
	toldLost map[uint32]uint32
}

func (s *session) attach(stays bool) *attachment {
	a := &attachment{session: s, interrupts: make(chan os.Signal, 1), others: make(chan os.Signal, 1), labels: s.labeller(), waitingSince: time.Now()}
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

// see follows a task to its end. Only Ctrl-C cancels it: anything else that ends this process may be a laptop being closed on a three-day run.
func (a *attachment) see(ctx context.Context, name string, shipment *client.Shipment) error {
	a.name = name
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() {
		// From here on a second Ctrl-C ends the process.
		if signal.Stop(a.interrupts); len(a.interrupts) == 0 {
			stop()
			return
		}
		a.remark("sublet: cancelling %s; press Ctrl-C again not to wait for it", name)
		if _, err := a.Cancel(watching, name); err != nil && client.Code(err) != client.Conflict {
			a.remark("sublet: %v", err)
			stop()
		}
	})()
	var task *pb.WorkView
	task, err := a.Watch(watching, name, client.WatchOptions{
		Output: func(p *pb.LogPiece) error { return a.print(task, p) },
		Until:  func(seen *pb.WorkView) bool { task = seen; a.narrate(seen); return false },
	})
	if err = cmp.Or(err, a.labels.flush()); !task.GetSummary().GetEnded() {
		if client.Code(err) == client.NotFound {
			return fmt.Errorf("%s was deleted", name)
		}
		a.remark("sublet: %s carries on; `sublet logs -f %s` follows it, `sublet get %s` fetches its files and `sublet cancel %s` stops it", name, name, name, name)
		return err
	}
	return a.conclude(watching, task, shipment, err)
}

func (a *attachment) print(task *pb.WorkView, p *pb.LogPiece) error {
	a.dropped = a.dropped || p.GetStream() == pb.LogStream_LOG_STREAM_NOTICE
	if a.json {
		return writeJSON(a.stdout, pieceJSON(p), "")
	}
	if task.GetSummary().GetSingle() {
		return a.write(p.GetStream(), p.GetData())
	}
	return a.labels.print(fmt.Sprint(a.name, "/", p.GetIndex()), p)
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
		a.tell("%s: %s", a.name, waiting)
	}
	if !summary.GetSingle() || summary.GetEnded() || len(task.GetPlacements()) == 0 || task.GetPlacements()[0].GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING {
		return
	}
	p := task.GetPlacements()[0]
	place := fmt.Sprintf("%s (attempt %d)", p.GetMember(), p.GetAttempt())
	if place != a.place && p.GetAttempt() > 1 {
		a.tell("%s now runs on %s", a.name, place)
	}
	a.place = place
}

// tellLosses speaks even under --quiet, since lost work is no routine matter.
func (a *attachment) tellLosses(task *pb.WorkView) {
	for _, p := range task.GetPlacements() {
		for _, i := range p.GetInterruptions() {
			// The end of the last attempt is the task's own, and is told as that.
			last := task.GetSummary().GetEnded() && i.GetAttempt() == p.GetAttempt() || task.GetState() == fleet.Word(fleet.Reverting)
			if i.GetAttempt() > a.toldLost[p.GetIndex()] && (!last || i.GetCause() == pb.Interruption_CAUSE_KILLED) {
				label := fmt.Sprint(a.name, "/", p.GetIndex())
				a.toldLost[p.GetIndex()] = i.GetAttempt()
				a.remark("sublet: %s: %s", label, words.Interruption(label, i))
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

func (a *attachment) conclude(ctx context.Context, task *pb.WorkView, shipment *client.Shipment, errOutput error) error {
	var errFiles error
	var made []string
	if summary := task.GetSummary(); summary.GetSingle() {
		var back client.Fetched
		if back, errFiles = a.BringBack(ctx, a.name, ".", shipment); len(back.Files) > 0 {
			a.tell("brought back %s (%s): %s", units.Count(len(back.Files), "file"), units.Size(back.Bytes), some(back.Files))
		}
		if made = back.Names; len(back.SetAside) > 0 {
			a.remark("sublet: kept your own %s, which is not the file that was shipped; the task's version is in %s", some(back.SetAside), back.AsideDir)
		}
	} else {
		var fetched []client.Fetched
		fetched, errFiles = a.Get(ctx, a.name, client.OutDir(a.name), client.GetOptions{})
		a.tell("%s: %s; %s", a.name, words.Counts(summary), describeFetched(fetched, client.OutDir(a.name)))
		for _, f := range fetched {
			made = append(made, f.Names...)
		}
		if errFiles == nil {
			a.warnOfStale(client.OutDir(a.name), fetched)
		}
	}
	if unmatched := fleet.Unmatched(a.outputs, made); len(unmatched) > 0 && errFiles == nil && exitOf(task) == 0 {
		a.remark("sublet: warning: it made or changed nothing that --output %s names; `sublet get %s --all` fetches what it did make", some(unmatched), a.name)
	}
	if errFiles != nil {
		errFiles = fmt.Errorf("cannot bring its files back: %w; `sublet get %s` tries again", errFiles, a.name)
	}
	if a.dropped {
		errOutput = errors.Join(errOutput, errors.New("some of its output was dropped; have it write that much to a file"))
	}
	// A command's own exit code speaks for itself, as it would in a shell.
	if problem := task.GetSummary().GetError(); problem != nil && (!task.GetSummary().GetSingle() || !problem.GetExited() || problem.GetExitCode() > 128) {
		a.remark("sublet: %s", problem.GetText())
	}
	return failing(exitOf(task), errors.Join(errOutput, errFiles), a.printer)
}

// failing gives a command's exit code the last word over sublet's own trouble.
func failing(code exitCode, err error, p printer) error {
	if code == 0 {
		return err
	}
	if err != nil {
		p.remark("sublet: %v", err)
	}
	return code
}

func exitOf(task *pb.WorkView) exitCode {
	if task.GetState() == fleet.Word(fleet.Succeed) {
		return 0
	}
	return exitCode(min(max(task.GetSummary().GetError().GetExitCode(), exitFailure), 255))
}

// some lists the first few.
func some(names []string) string {
	const most = 4
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
