//go:build linux

package reach

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
	"github.com/sublet/sublet/internal/wake"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/sshd"
)

const (
	// An exec is hung up on, as a remote shell is, and killed this much later.
	execGrace = 2 * time.Second
	// maxExecBytes keeps a command, with its variables replaced, within one message to the supervisor.
	maxExecBytes = 2 << 20
	// Its end is looked for often once its output has ended, and otherwise seldom.
	firstEndCheck, slowestEndCheck = time.Millisecond, 500 * time.Millisecond
	tidyEvery                      = 5 * time.Second
	exitSignalled                  = 128
)

func (s *server) exec(v visit, req *pb.ExecRequest) error {
	l, err := s.execLaunch(v, req)
	if err != nil {
		return err
	}
	s.attended.Store(l.GetKey(), nil)
	defer s.tidyNow.Raise()
	defer s.attended.Delete(l.GetKey())
	ends, err := s.Supervisor.Attach(l)
	if err != nil {
		s.abandon(l)
		if errors.Is(err, supervisor.ErrNoGuest) {
			return v.notRunning()
		}
		return fmt.Errorf("%s could not start the command: %w; `sublet doctor %[1]s` may show why", s.Name, err)
	}
	s.log.Info("running a user's command beside a guest", "user", v.caller, "directory", v.guest.Dir.Name)
	_ = v.Accept() // A tunnel that has ended is noticed below.
	streams := relay(v.Conn, ends, req.GetInput())
	defer streams.close()
	run := s.awaitExec(v.Context(), l, streams.ended)
	if run == nil {
		// Its input stays open until it has gone, or it might take what was cut short for whole.
		s.abandon(l)
		stopping, cancel := context.WithTimeout(context.WithoutCancel(v.Context()), 2*execGrace)
		defer cancel()
		s.awaitExec(stopping, l, nil)
		return fmt.Errorf("%s lost track of the command; run it again", s.Name)
	}
	streams.drain()
	result, err := bus.Encode(execResult(run))
	if err != nil {
		return err
	}
	return v.Send(tunnel.Result, result)
}

func (s *server) execLaunch(v visit, req *pb.ExecRequest) (*pb.Launch, error) {
	if req.GetSubsystem() != "" {
		req.Command = sandbox.OwnCommand(sshd.Argument, req.GetSubsystem())
	}
	if len(req.GetCommand()) == 0 {
		return nil, fleet.Refuse(fleet.Invalid, "the command is empty; name a program to run")
	}
	if err := s.mayCommand(v); err != nil {
		return nil, err
	}
	guest := v.Guest.GetLaunch()
	v.Spec = proto.CloneOf(v.Spec)
	v.Spec.Command = req.GetCommand()
	l, err := v.guest.Describe(v.Context(), v.View, reconcile.Command{Kind: pb.RunKind_RUN_KIND_EXEC}, guest.GetPorts())
	if err != nil {
		return nil, fmt.Errorf("the command %w", err)
	}
	l.LogSubject, l.Masked, l.Paths, l.Stop = "", nil, nil, &pb.Stop{Signal: "HUP", Grace: durationpb.New(execGrace)}
	if l.Attachment = (&pb.Attachment{Guest: guest.GetKey()}); req.GetWindow() != nil {
		size := windowSize(req.GetWindow())
		l.Attachment.Rows, l.Attachment.Columns = uint32(size.Row), uint32(size.Col)
	}
	if req.GetTerm() != "" {
		l.Env = append(slices.DeleteFunc(l.Env, func(pair string) bool { return strings.HasPrefix(pair, "TERM=") }),
			"TERM="+req.GetTerm())
	}
	if proto.Size(l) > maxExecBytes {
		s.removeTmp(l)
		return nil, fleet.Refuse(fleet.Invalid, "the command is too long once its variables are replaced; put it in a script")
	}
	return l, nil
}

func (s *server) execRun(l *pb.Launch) *pb.Run {
	runs, _ := s.Supervisor.RunsOf(l.GetDirectory(), "")
	if i := slices.IndexFunc(runs, func(run *pb.Run) bool { return run.GetLaunch().GetKey() == l.GetKey() }); i >= 0 {
		return runs[i]
	}
	return nil
}

// awaitExec returns nil if ctx ends first. It leaves the reconciler's signal alone, which wakes only one goroutine.
func (s *server) awaitExec(ctx context.Context, l *pb.Launch, outputEnded <-chan struct{}) *pb.Run {
	for pause := firstEndCheck; ; pause = min(pause*3/2, slowestEndCheck) {
		if run := s.execRun(l); run == nil || run.GetEnded() {
			return run
		}
		select {
		case <-outputEnded:
			outputEnded, pause = nil, firstEndCheck
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *server) abandon(l *pb.Launch) {
	// A supervisor that has lost its agent stops it anyway.
	_ = s.Supervisor.Stop(l.GetKey(), "was stopped, as its user has gone")
	if s.execRun(l) == nil {
		s.removeTmp(l)
	}
}

// execResult never reports success for a command that was cut short, whatever that made of its signal.
func execResult(run *pb.Run) *pb.ExecResult {
	result := &pb.ExecResult{ExitCode: run.GetExitCode()}
	if run.GetInterrupted() || run.GetUnstarted() {
		result.Detail = reconcile.Brief(run.GetDetail())
	}
	if run.GetInterrupted() {
		if result.ExitCode = exitSignalled + uint32(syscall.SIGHUP); run.GetKilled() {
			result.ExitCode = exitSignalled + uint32(syscall.SIGKILL)
		}
	}
	return result
}

// keepTidying forgets the execs that have ended, those of an earlier agent too.
func (s *server) keepTidying(ctx context.Context) {
	for {
		select {
		case <-s.tidyNow:
		case <-time.After(wake.Next(tidyEvery)):
		case <-ctx.Done():
			return
		}
		runs, _ := s.Supervisor.Runs(func(run *pb.Run) bool {
			return run.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_EXEC && run.GetEnded()
		})
		for _, run := range runs {
			if _, attended := s.attended.Load(run.GetLaunch().GetKey()); !attended {
				s.removeTmp(run.GetLaunch())
				_ = s.Supervisor.Forget(run.GetLaunch().GetKey()) // The next round tries again.
			}
		}
	}
}

func (s *server) removeTmp(l *pb.Launch) {
	tmp := runtime.TmpDir(filepath.Join(s.Users.Dir, disk.Directories, l.GetDirectory()), l.GetKey())
	if err := content.RemoveAll(tmp); err != nil {
		s.log.Warn("cannot remove a command's temporary files", "directory", l.GetDirectory(), "error", err)
	}
}

// mayCommand keeps everyone but the owner from running anything in the owner's account.
func (s *server) mayCommand(v visit) error {
	user := v.Spec.GetUser()
	confined, err := s.Users.Confines(v.Spec)
	if err != nil {
		return fmt.Errorf("the command %w", err)
	}
	if !confined && v.caller != user {
		return fleet.Refuse(fleet.Forbidden,
			"%s runs unconfined on %s, as its owner %s, so only %[3]s may run commands there; "+
				"use `sublet logs` or `sublet forward`, or move it to another member", v.label(), s.Name, user)
	}
	return nil
}
