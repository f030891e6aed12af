package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/admin"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	agent "github.com/sublet/sublet/services/member-agent"
)

const (
	demoProgram = "hasher"
	demoWork    = 5 * time.Second
	demoLimit   = 2 * time.Minute
)

func demoCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "demo", Short: "Watch a guest move when its machine's owner returns, on a throw-away fleet", GroupID: cli.Trying,
		Args: cli.Takes,
		RunE: runDemo,
	}
	cmd.Flags().Bool("stay", false, "keep the fleet and its dashboard up afterwards, until Ctrl-C")
	cmd.AddCommand(demoGuestCommand(), demoOwnerCommand())
	return cmd
}

// demo plays the user and the owner. Everything else that it prints comes from the fleet's events and the guest's log.
type demo struct {
	cmd    *cobra.Command
	client *client.Client
	self   string
	steps  string
	cores  map[string]int
	began  time.Time

	printing sync.Mutex
}

func runDemo(cmd *cobra.Command, _ []string) (err error) {
	machine, err := agent.ThisMachine()
	if err != nil {
		return err
	}
	if len(machine.CPUs) < 2 {
		return errors.New("the demo needs two cores, one for each member, and this process may use only one")
	}
	d := &demo{cmd: cmd, cores: map[string]int{}, began: time.Now(), steps: strconv.FormatUint(stepsIn(demoWork), 10)}
	if d.self, err = os.Executable(); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "sublet-demo-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, content.RemoveAll(dir)) }()
	var f localFleet
	stay, _ := cmd.Flags().GetBool("stay") // The flag exists.
	if !stay {
		f.without = []string{fleet.Priority, fleet.WarmPool}
	}
	if f.site, err = newSite(dir,
		slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelWarn}))); err != nil {
		return err
	}
	for i, cpu := range machine.CPUs[len(machine.CPUs)-2:] {
		d.cores[memberName(i)] = cpu
		f.members = append(f.members, agent.Config{CPUs: []int{cpu}, MemoryBytes: machine.MemoryBytes / 2, StopGuests: true})
	}
	stop, err := f.listenByDefault(cmd.Context())
	if err != nil {
		return err
	}
	defer stop()
	return f.run(cmd.Context(), func(ctx context.Context) error {
		if d.client, err = client.Connect(client.Options{Home: dir}); err != nil {
			return err
		}
		defer d.client.Close()
		link, err := d.client.SignInLink(ctx, false)
		if err != nil {
			return err
		}
		d.say("demo", "watch it at %s", link.GetUrl())
		if err := d.play(ctx, dir); err != nil || !stay {
			return err
		}
		d.say("demo", "staying up until Ctrl-C; for another link, run: %s=%s %s dashboard",
			home.Env, words.Quoted(dir), words.Quoted(d.self))
		<-ctx.Done()
		return nil
	})
}

func (d *demo) say(who, format string, args ...any) {
	d.printing.Lock()
	defer d.printing.Unlock()
	say(d.cmd, "%5.1fs  %-6s  %s", time.Since(d.began).Seconds(), who, fmt.Sprintf(format, args...))
}

func (d *demo) play(ctx context.Context, dir string) error {
	d.say("demo", "a fleet of two members with a core each, on default settings")
	moved, err := d.disturbedRun(ctx)
	if err != nil {
		return err
	}
	moves, err := d.client.Moves(ctx)
	if err != nil {
		return err
	}
	if len(moves) == 0 {
		return errors.New("the guest finished without being moved; run the demo again on a quieter machine")
	}
	for _, move := range moves {
		if move, err = d.client.AwaitMove(ctx, move.GetId()); err != nil {
			return err
		}
		trace, err := d.client.Trace(ctx, move)
		if err != nil {
			return err
		}
		say(d.cmd, "\n%s", admin.Waterfall(move, trace))
	}

	d.say("demo", "running the same computation outside sublet, undisturbed")
	alone := exec.CommandContext(ctx, d.self, "demo", "guest", d.steps)
	alone.Dir = dir
	output, err := alone.Output()
	if err != nil {
		return errors.Join(ctx.Err(), fmt.Errorf("the undisturbed run: %w", err))
	}
	_, undisturbed, _ := strings.Cut(strings.TrimSpace(string(output)), resultPrefix)
	d.say("demo", "moved:       %s", moved)
	d.say("demo", "undisturbed: %s", undisturbed)
	if moved != undisturbed {
		return errors.New("the two results differ, which is a bug in sublet")
	}
	d.say("demo", "the results are equal: the owner got the core back, and the guest lost nothing")
	return nil
}

// disturbedRun runs the guest on the fleet, brings the owner back once it is under way, and returns its result.
func (d *demo) disturbedRun(parent context.Context) (result string, err error) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	ctx, cancel := context.WithTimeout(parent, demoLimit)
	defer cancel()
	helpers.Go(func() {
		// It ends with ctx, and the guest's log below decides how the demo went.
		_ = d.client.Events(ctx, client.EventOptions{Follow: true},
			func(e *pb.Event) error { d.say("fleet", "%s", e.GetText()); return nil })
	})
	helpers.Go(func() { d.reportHold(ctx) })
	_, err = d.client.Apply(ctx, []*pb.Definition{{
		Program: &pb.Program{Name: demoProgram},
		// Exclusive, so that its lease ends it even if the demo is killed.
		Spec: &pb.Spec{Command: []string{d.self, "demo", "guest", d.steps, "--stay"}, Exclusive: true},
	}}, client.ApplyOptions{})
	if err != nil {
		return "", err
	}

	ownerBack := false
	err = d.client.Logs(ctx, demoProgram, client.LogOptions{Follow: true}, func(piece *pb.LogPiece) error {
		for line := range bytes.Lines(piece.GetData()) {
			text := strings.TrimSpace(string(line))
			d.say("guest", "%s (on %s)", text, piece.GetMember())
			if digest, done := strings.CutPrefix(text, resultPrefix); done {
				result = digest
				return io.EOF
			}
			if !ownerBack && strings.HasPrefix(text, "30%") {
				ownerBack = true
				helpers.Go(func() { d.beOwner(ctx, piece.GetMember()) })
			}
		}
		return nil
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return "", d.stuck(parent)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return result, err
}

func (d *demo) stuck(ctx context.Context) error {
	why, err := d.client.Why(ctx, demoProgram)
	if err != nil || len(why.GetPlacements()) == 0 {
		return errors.Join(fmt.Errorf("the guest did not finish within %s", demoLimit), err)
	}
	return fmt.Errorf("the guest did not finish within %s: %s; the demo needs two cores that are otherwise idle",
		demoLimit, why.GetPlacements()[0].GetNow())
}

// beOwner keeps a member's core busy until ctx ends.
func (d *demo) beOwner(ctx context.Context, member string) {
	owner := exec.CommandContext(ctx, d.self, "demo", "owner", strconv.Itoa(d.cores[member]))
	// The owner's process ends with this pipe, so it cannot outlive the demo.
	_, err := owner.StdinPipe()
	if err == nil {
		err = owner.Start()
	}
	if err == nil {
		d.say("owner", "is back on %s: process %d now wants all of core %d", member, owner.Process.Pid, d.cores[member])
		err = owner.Wait()
	}
	if ctx.Err() == nil {
		d.say("owner", "stopped early: %v", err)
	}
}

// reportHold shows what the rebalancer is thinking while it waits to be sure.
func (d *demo) reportHold(ctx context.Context) {
	for bus.Pause(ctx, 3*time.Second) {
		view, _ := d.client.Sched(ctx) // Without an answer there is nothing to show.
		for _, note := range view.GetNotes() {
			d.say("sched", "%s", note.GetText())
		}
	}
}
