//go:build linux

// Package supervisor is the small process that is the parent of a member's guests, and the agent's client for it.
//
// Guests outlive the agent because the keeper, not the agent, holds their pipes and collects their exit codes.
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
	"github.com/sublet/sublet/services/member-agent/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	// How long the loop sleeps: with nothing to watch, with a deadline to keep, and with something about to happen.
	restTick       = time.Second
	watchTick      = 50 * time.Millisecond
	eagerTick      = 5 * time.Millisecond
	requestsAtOnce = 16
	// firstAgentWithin is how long a new keeper waits for the agent that started it.
	firstAgentWithin = 10 * time.Second
)

// keeper's fields belong to the goroutine of loop.
type keeper struct {
	dir     string
	log     *slog.Logger
	tag     proc.Tag
	bootID  string
	finder  proc.Finder
	runs    map[string]*run
	journal *journal
	// cgroups is looked for when a run first has a memory limit.
	cgroups func() proc.MemoryCgroups
	oom     *proc.OOMWatch
	// living is read by the goroutines that spool output, to share out the disk.
	living atomic.Int64
	// overlays is shared with the threads that fork guests.
	overlays overlays
	networks map[string]*sharedNetwork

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

// Run keeps the guests of the member whose keeper directory is dir.
func Run(dir string, log *slog.Logger) error {
	lock, err := home.Lock(dir, "keeper")
	if errors.Is(err, home.ErrLocked) {
		return nil
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	if original := Original(dir); original != "" {
		return fmt.Errorf("%s is a copy of %s, whose keeper is running", dir, original)
	}
	syscall.Umask(0o022)
	proc.KeepDescriptors()
	k := &keeper{
		dir: dir, log: log, bootID: proc.BootID(), runs: map[string]*run{}, leaveAfter: proc.Now() + firstAgentWithin,
		arrivals: make(chan *link), requests: make(chan request, requestsAtOnce), news: make(chan sandboxNews), wake: wake.New(),
		cgroups: sync.OnceValue(proc.FindMemoryCgroups), overlays: overlays{of: map[string]*os.File{}},
		oom: proc.NewOOMWatch(), networks: map[string]*sharedNetwork{},
	}
	if k.tag, err = loadTag(dir); err != nil {
		return err
	}
	if err := proc.Wear(k.tag); err != nil {
		return err
	}
	// Orphans come to us, so their CPU time is counted as guests' and none is left a zombie.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("becoming a subreaper: %w", err)
	}
	signals := make(chan os.Signal, 16)
	// Handling the rest also keeps guests from inheriting them as ignored, as they are under nohup.
	signal.Notify(signals, syscall.SIGCHLD, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGPIPE)
	if err := k.recover(); err != nil {
		return err
	}
	listener, err := listen(dir)
	if err != nil {
		return err
	}
	defer listener.Close()
	go k.accept(listener)
	k.loop(signals)
	return nil
}

func (k *keeper) accept(listener net.Listener) {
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
		k.arrivals <- l
		go l.read(k.requests)
	}
}

func (k *keeper) loop(signals <-chan os.Signal) {
	trimmer := proc.NewTrimmer(0)
	defer trimmer.Stop()
	for {
		sleep := k.tend()
		if k.living.Load() == 0 && (k.closing || k.agent == nil && proc.Now() >= k.leaveAfter) {
			return
		}
		select {
		case l := <-k.arrivals:
			k.welcome(l)
		case req := <-k.requests:
			// Waking this thread costs more than most requests do.
			k.serve(req)
			for range len(k.requests) {
				k.serve(<-k.requests)
			}
		case news := <-k.news:
			k.hear(news.run, news.SandboxNews)
		case sig := <-signals:
			// Every guest's end comes this way.
			trimmer.Postpone()
			if sig == syscall.SIGTERM {
				k.closing = true
				for _, r := range k.runs {
					k.stop(r, "was stopped, as its member was shut down")
				}
			}
		case <-k.wake:
		case <-time.After(sleep):
		}
	}
}

func (k *keeper) welcome(l *link) {
	k.agent.close()
	k.agent, k.leaveAfter = l, 0
	l.send(&pb.KeeperUpdate{Runs: k.records(), Mounts: sandbox.CanMount(), Networks: true})
}

func (k *keeper) serve(req request) {
	switch {
	case req.from != k.agent:
		// Its successor has already been told what runs, and must not be contradicted.
		return
	case req.KeeperRequest == nil:
		k.agent.close()
		k.agent = nil
		return
	}
	update := &pb.KeeperUpdate{Id: req.GetId()}
	r, err := k.perform(req.KeeperRequest)
	if err != nil {
		update.Error = err.Error()
	}
	if r != nil {
		update.Runs = append(update.Runs, r.record())
	}
	k.agent.send(update)
}

func (k *keeper) perform(req *pb.KeeperRequest) (*run, error) {
	switch op := req.GetRequest().(type) {
	case *pb.KeeperRequest_Launch:
		return k.launch(op.Launch)
	case *pb.KeeperRequest_Portable:
		return k.launch(op.Portable)
	case *pb.KeeperRequest_Hold:
		r := k.runs[op.Hold.GetKey()]
		return r, k.hold(r, op.Hold)
	case *pb.KeeperRequest_Attach:
		return k.attach(op.Attach)
	case *pb.KeeperRequest_OpenSocket:
		return nil, k.openSocket(op.OpenSocket)
	case *pb.KeeperRequest_Stop:
		r := k.runs[op.Stop.GetKey()]
		k.end(r, op.Stop)
		return r, nil
	case *pb.KeeperRequest_Park:
		r := k.runs[op.Park.GetKey()]
		return r, k.park(r, op.Park.GetParking())
	case *pb.KeeperRequest_Renew:
		for _, key := range op.Renew.GetKeys() {
			if r := k.runs[key]; r != nil && r.leaseUntil != 0 {
				r.leaseUntil = time.Duration(op.Renew.GetUntil())
			}
		}
		return nil, nil
	case *pb.KeeperRequest_Limit:
		r := k.runs[op.Limit.GetKey()]
		if r != nil && r.GetLaunch().GetAllowance() != nil {
			if r.Launch.Allowance.MemoryBytes = op.Limit.GetMemoryBytes(); r.GetCgroup() != "" {
				_ = proc.SetLimit(r.GetCgroup(), op.Limit.GetMemoryBytes()) // One below what it holds is left to the agent's watch.
			}
		}
		return r, nil
	case *pb.KeeperRequest_Hush:
		k.hush(op.Hush.GetKeys(), time.Duration(op.Hush.GetUntil()))
		return nil, nil
	case *pb.KeeperRequest_Freeze:
		return nil, k.freeze(k.runs[op.Freeze.GetKey()], time.Duration(op.Freeze.GetUntil()))
	case *pb.KeeperRequest_Thaw:
		if !k.thaw(k.runs[op.Thaw]) {
			return nil, errors.New("the guest did not stay frozen")
		}
		return nil, nil
	case *pb.KeeperRequest_Forget:
		return nil, k.forget(op.Forget.GetKeys())
	}
	return nil, errors.New("this keeper is from an older release and does not know that request")
}

// tend does whatever is due, and returns how long the loop may sleep.
func (k *keeper) tend() time.Duration {
	k.reap()
	now, sleep := proc.Now(), restTick
	// New guests are looked at together, and most brief ones are gone before they need to be.
	if k.mayLook = now-k.lookedAt >= watchTick/2; k.mayLook {
		k.lookedAt = now
	}
	holdBack := now-k.heldBackAt >= restTick-watchTick
	if holdBack {
		k.heldBackAt = now
	}
	sleep = min(sleep, k.watchMemory(now, holdBack))
	look := k.looker()
	for _, r := range k.runs {
		if !r.GetEnded() {
			sleep = min(sleep, k.tendRun(r, now, holdBack, look))
		}
	}
	return min(sleep, k.tellOfOutput(now))
}

// tellOfOutput tells the agent which runs have printed, at most every watchTick.
func (k *keeper) tellOfOutput(now time.Duration) (sleep time.Duration) {
	if now-k.toldAt < watchTick {
		return watchTick
	}
	update := &pb.KeeperUpdate{}
	for _, r := range k.runs {
		if r.spool.takeNews() {
			update.Runs = append(update.Runs, r.record())
		}
	}
	if len(update.Runs) == 0 {
		return restTick
	}
	k.toldAt = now
	k.agent.send(update)
	return watchTick
}
