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
	trialLimit  = 20 * time.Second
	demoLimit   = 2 * time.Minute
)

func demoCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "demo", Short: "Watch a guest move when an owner returns, on a throw-away fleet", GroupID: cli.Trying,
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
	// live says that the guest is to move as a live process, and so saves nothing.
	live  bool
	cores map[string]int
	began time.Time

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
	if err := d.chooseGuest(ctx); err != nil {
		return err
	}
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
		if d.live && move.GetHow() != pb.How_HOW_PROCESS {
			return errors.New("the guest could not be moved live and started again, though this machine passed its trial")
		}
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

// chooseGuest waits for the members' trial of CRIU, which decides whether the guest needs code for checkpoints.
func (d *demo) chooseGuest(ctx context.Context) error {
	for began := time.Now(); ; {
		members, err := d.client.Members(ctx, client.MemberOptions{})
		if err != nil {
			return err
		}
		untried, lack := false, ""
		for _, member := range members {
			switch can := member.GetFacts().GetRestoring(); {
			case can.GetUntried():
				untried, lack = true, "its trial of CRIU is taking too long"
			case !can.GetOwners():
				lack = can.GetLack()
			}
		}
		if untried && time.Since(began) < trialLimit && bus.Pause(ctx, 100*time.Millisecond) {
			continue
		}
		if d.live = lack == ""; d.live {
			d.say("demo", "the guest has no code for checkpoints, and will be moved as a live process")
		} else {
			d.say("demo", "the guest saves when it is asked to; this machine cannot move a live process, as %s", lack)
		}
		return nil
	}
}

func (d *demo) guest() *pb.Spec {
	// Exclusive, so that its lease ends it even if the demo is killed.
	spec := &pb.Spec{Command: []string{d.self, "demo", "guest", d.steps, "--stay"}, Exclusive: true}
	if d.live {
		// The guest is the members' owner's, whose work moves live only if it asks to.
		spec.Migrate, spec.Fallback = pb.Migrate_MIGRATE_PROCESS, pb.Fallback_FALLBACK_RESTART
		spec.Command = append(spec.Command, "--no-checkpoint")
	}
	return spec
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
	program := &pb.Definition{Program: &pb.Program{Name: demoProgram}, Spec: d.guest()}
	_, err = d.client.Apply(ctx, []*pb.Definition{program}, client.ApplyOptions{})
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
