//go:build linux

// Package supervisor is the small process that is the parent of a member's guests, and the agent's client for it.
//
// Guests outlive the agent because the supervisor, not the agent, holds their pipes and collects their exit codes.
// It knows nothing of the bus. It stops whole process trees, keeps guests at idle priority, and ends
// an exclusive guest whose lease runs out. It exits once it has neither an agent nor a guest.
package supervisor

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/cgroup"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	// How long the loop sleeps: with nothing to watch, with a deadline to keep, and with something about to happen.
	restTick  = time.Second
	watchTick = 50 * time.Millisecond
	eagerTick = 5 * time.Millisecond
	// firstAgentWithin is how long a new supervisor waits for the agent that started it.
	firstAgentWithin = 10 * time.Second
)

// LockName is that of the lock that a supervisor holds in its directory.
const LockName = "keeper"

// supervisor's fields belong to the goroutine of loop.
type supervisor struct {
	dir     string
	log     *slog.Logger
	tag     proc.Tag
	bootID  string
	finder  proc.Finder
	runs    map[string]*run
	journal *journal
	// scopes is nil where systemd gives none, and isolation then says why.
	scopes    *cgroup.Scopes
	isolation *pb.Isolation
	// spared is how many of the lent cores guests are kept off. What is spared is given back at spareUntil.
	spared     int
	spareUntil time.Duration
	// cgroups is for a machine without scopes, and is looked for when a run first has a memory limit.
	cgroups func() proc.MemoryCgroups
	oom     *proc.OOMWatch
	// living is read by the goroutines that spool output, to share out the disk.
	living atomic.Int64
	// stages is shared with the threads that fork guests.
	stages   stages
	networks networks
	workdirs workdirs

	agent    *link
	arrivals chan *link
	requests chan request
	news     chan sandboxNews
	wake     wake.Signal
	// heldBackAt is when every guest's priority was last set, and toldAt when the agent was last told of output.
	heldBackAt, toldAt time.Duration
	// mayLook says whether new guests' processes are searched for in this round, and lookedAt when they last were.
	mayLook    bool
	lookedAt   time.Duration
	leaveAfter time.Duration
	closing    bool
}

// Run keeps the guests of the member whose supervisor directory is dir.
func Run(dir string, log *slog.Logger) error {
	lock, err := home.Lock(dir, LockName)
	if errors.Is(err, home.ErrLocked) {
		return nil
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	if original := Original(dir); original != "" {
		return fmt.Errorf("%s is a copy of %s, whose supervisor is running", dir, original)
	}
	syscall.Umask(0o022)
	proc.KeepDescriptors()
	s := &supervisor{
		dir: dir, log: log, bootID: proc.BootID(), runs: map[string]*run{},
		arrivals: make(chan *link), requests: make(chan request), news: make(chan sandboxNews), wake: wake.New(),
		cgroups: sync.OnceValue(proc.FindMemoryCgroups), stages: stages{of: map[string]*os.File{}}, networks: networks{},
		workdirs: workdirs{lost: make(chan *run), of: map[*run]*workdir{}},
	}
	if s.tag, err = loadTag(dir); err != nil {
		return err
	}
	if err := proc.Wear(s.tag); err != nil {
		return err
	}
	// Orphans come to us, so their CPU time is counted as guests' and none is left a zombie.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("becoming a subreaper: %w", err)
	}
	signals := make(chan os.Signal, 16)
	// Handling the rest also keeps guests from inheriting them as ignored, as they are under nohup.
	signal.Notify(signals, syscall.SIGCHLD, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGPIPE)
	if err := s.recover(); err != nil {
		return err
	}
	listener, err := listen(dir)
	if err != nil {
		return err
	}
	defer listener.Close()
	// An agent that has dialled waits for this, however slow systemd is.
	s.openScopes()
	s.oom, s.leaveAfter = proc.NewOOMWatch(), proc.Now()+firstAgentWithin
	go s.accept(listener)
	s.loop(signals)
	return nil
}

func (s *supervisor) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(watchTick)
			continue
		}
		l := newLink(conn)
		s.arrivals <- l
		go l.read(s.requests)
	}
}

func (s *supervisor) loop(signals <-chan os.Signal) {
	trimmer := proc.NewTrimmer()
	defer trimmer.Stop()
	for {
		sleep := s.tend()
		if s.living.Load() == 0 && (s.closing || s.agent == nil && proc.Now() >= s.leaveAfter) {
			return
		}
		if len(s.runs) == 0 && s.agent != nil {
			// Whatever could give it something to do will wake it.
			sleep = time.Hour
		}
		select {
		case l := <-s.arrivals:
			s.welcome(l)
		case req := <-s.requests:
			s.serve(req)
		case news := <-s.news:
			s.hear(news.run, news.SandboxNews)
		case r := <-s.workdirs.lost:
			// A command that has just ended by itself has no view left to enter, and is not to be run again.
			s.reap()
			r.stop("was stopped, as the directory that it was shipped from has been deleted or renamed")
		case sig := <-signals:
			// Every guest's end comes this way.
			trimmer.Postpone()
			if sig == syscall.SIGTERM {
				s.closing = true
				for _, r := range s.runs {
					r.stop("was stopped, as its member was shut down")
				}
			}
		case <-s.wake:
		case <-time.After(sleep):
		}
	}
}

func (s *supervisor) welcome(l *link) {
	s.agent.close()
	s.agent, s.leaveAfter = l, 0
	hello := &pb.KeeperUpdate{Runs: s.records(), Mounts: sandbox.CanMount(), Networks: true, Inputs: true, Layers: true}
	hello.Isolation = s.isolation
	if err := tryFuse(); err != nil {
		hello.NoFuse = err.Error()
	}
	l.send(hello)
}

func (s *supervisor) serve(req request) {
	switch {
	case req.from != s.agent:
		// Its successor has already been told what runs, and must not be contradicted.
		return
	case req.KeeperRequest == nil:
		s.agent.close()
		s.agent = nil
		return
	}
	update := &pb.KeeperUpdate{Id: req.GetId()}
	r, err := s.perform(req.KeeperRequest)
	if err != nil {
		errno, _ := errors.AsType[syscall.Errno](err)
		update.Error, update.Errno = err.Error(), uint32(errno)
	}
	if r != nil {
		update.Runs = append(update.Runs, r.record())
	}
	s.agent.send(update)
}

func (s *supervisor) perform(req *pb.KeeperRequest) (*run, error) {
	switch op := req.GetRequest().(type) {
	case *pb.KeeperRequest_Launch:
		return s.launch(op.Launch)
	case *pb.KeeperRequest_Hold:
		r := s.runs[op.Hold.GetKey()]
		return r, s.hold(r, op.Hold)
	case *pb.KeeperRequest_Attach:
		return s.attach(op.Attach)
	case *pb.KeeperRequest_Feed:
		r := s.runs[op.Feed.GetKey()]
		return r, r.feed(op.Feed)
	case *pb.KeeperRequest_OpenSocket:
		return nil, s.openSocket(op.OpenSocket)
	case *pb.KeeperRequest_Stop:
		r := s.runs[op.Stop.GetKey()]
		r.end(op.Stop)
		return r, nil
	case *pb.KeeperRequest_Park:
		r := s.runs[op.Park.GetKey()]
		return r, s.park(r, op.Park.GetParking())
	case *pb.KeeperRequest_Renew:
		for _, key := range op.Renew.GetKeys() {
			if r := s.runs[key]; r != nil && r.leaseUntil != 0 {
				r.leaseUntil = time.Duration(op.Renew.GetUntil())
			}
		}
		return nil, nil
	case *pb.KeeperRequest_Limit:
		r := s.runs[op.Limit.GetKey()]
		if r != nil && r.GetLaunch().GetAllowance() != nil {
			r.Launch.Allowance.MemoryBytes = op.Limit.GetMemoryBytes()
			r.renewLimit()
		}
		return r, nil
	case *pb.KeeperRequest_Hush:
		s.throttle(op.Hush.GetKeys(), time.Duration(op.Hush.GetUntil()))
		return nil, nil
	case *pb.KeeperRequest_Spare:
		return nil, s.spare(op.Spare)
	case *pb.KeeperRequest_Freeze:
		return nil, s.freeze(s.runs[op.Freeze.GetKey()], time.Duration(op.Freeze.GetUntil()))
	case *pb.KeeperRequest_Thaw:
		if r := s.runs[op.Thaw]; r == nil || !r.frozen || !r.endPause((*run).processes) {
			return nil, errors.New("the guest did not stay frozen")
		}
		return nil, nil
	case *pb.KeeperRequest_Forget:
		return nil, s.forget(op.Forget.GetKeys())
	}
	return nil, errors.New("this supervisor is from an older release and does not know that request")
}

// tend does whatever is due, and returns how long the loop may sleep.
func (s *supervisor) tend() time.Duration {
	s.reap()
	now, sleep := proc.Now(), restTick
	if s.spareUntil != 0 && now >= s.spareUntil {
		_ = s.spare(nil) // Its scopes have gone, and their guests with them.
	}
	// New guests are looked at together, and most brief ones are gone before they need to be.
	if s.mayLook = now-s.lookedAt >= watchTick/2; s.mayLook {
		s.lookedAt = now
	}
	holdBack := now-s.heldBackAt >= restTick-watchTick
	if holdBack {
		if s.heldBackAt = now; s.isolation.GetLimitsDisks() && s.living.Load() > 0 {
			s.scopes.YieldDisks(now)
		}
	}
	sleep = min(sleep, s.watchMemory(now, holdBack))
	look := s.looker()
	for _, r := range s.runs {
		if !r.GetEnded() {
			sleep = min(sleep, s.tendRun(r, now, holdBack, look))
		}
	}
	return min(sleep, s.tellOfOutput(now))
}

// tellOfOutput tells the agent which runs have printed, at most every watchTick.
func (s *supervisor) tellOfOutput(now time.Duration) (sleep time.Duration) {
	if now-s.toldAt < watchTick {
		return watchTick
	}
	update := &pb.KeeperUpdate{}
	for _, r := range s.runs {
		if r.spool.takeNews() {
			update.Runs = append(update.Runs, r.record())
		}
	}
	if len(update.Runs) == 0 {
		return restTick
	}
	s.toldAt = now
	s.agent.send(update)
	return watchTick
}
