//go:build linux

package supervisor

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	startWithin = 5 * time.Second
	dialEvery   = 5 * time.Millisecond
)

// refusal is a supervisor's error. Its cause is what callers can tell it by.
type refusal struct {
	text  string
	cause syscall.Errno
}

func (r refusal) Error() string { return r.text }

func (r refusal) Unwrap() error { return r.cause }

// Client is an agent's connection to its supervisor, with a copy of the supervisor's runs.
type Client struct {
	Dir string
	// Command runs a supervisor, given its directory as a last argument.
	Command []string
	// Changed is called, from one goroutine, after runs have changed or printed, or the connection has come or gone.
	// It is given the directories of those that have started or ended.
	Changed func(directories []string, connection bool)
	// UserNamespace starts a supervisor in one, where it can mount without being root.
	UserNamespace bool

	writing sync.Mutex
	mu      sync.Mutex
	conn    net.Conn
	fault   error
	// noMounts is true of a supervisor that would overlook a launch's view, or fail it.
	noMounts bool
	// noLayers is true of one that would overlook a view's layers. noFuse says why it can show only whole ones.
	noLayers bool
	noFuse   string
	// noNetworks is true of one that would leave a confined guest in the machine's network.
	noNetworks bool
	// noInputs is true of one that would give a guest an empty input in place of its own.
	noInputs  bool
	isolation *pb.Isolation
	runs      map[string]*pb.Run
	// keys lists the runs of each directory, and of each placement.
	keys    map[string][]string
	lastID  uint64
	waiting map[uint64]chan error
}

// Keep stays connected until ctx ends, and starts a supervisor whenever there is none.
func (c *Client) Keep(ctx context.Context) {
	for pause := time.Duration(0); bus.Pause(ctx, pause); {
		conn, err := c.reach(ctx)
		c.mu.Lock()
		c.fault = err
		c.mu.Unlock()
		if pause = dialEvery; err == nil {
			c.follow(ctx, conn)
		} else {
			pause = time.Second
		}
		c.Changed(nil, true)
	}
}

func (c *Client) reach(ctx context.Context) (net.Conn, error) {
	if conn, err := dial(ctx, c.Dir); err == nil {
		return conn, nil
	}
	logPath, pause := filepath.Join(c.Dir, "keeper.log"), dialEvery
	var exited <-chan error
	for deadline := time.Now().Add(startWithin); time.Now().Before(deadline); {
		if exited == nil {
			var err error
			if exited, err = c.start(logPath); err != nil {
				return nil, fmt.Errorf("starting its supervisor: %w", err)
			}
		}
		if !bus.Pause(ctx, pause) {
			break
		}
		if conn, err := dial(ctx, c.Dir); err == nil {
			return conn, nil
		}
		select {
		case err := <-exited:
			if err != nil {
				said, _ := os.ReadFile(logPath)
				return nil, fmt.Errorf("its supervisor failed (%w): %.300s", err, bytes.TrimSpace(said))
			}
			// Another has the lock. That one is most likely on its way out, but one that has lost its socket stays.
			exited, pause = nil, min(2*pause, time.Second)
		default:
		}
	}
	return nil, fmt.Errorf("its supervisor did not answer; see %s", logPath)
}

func (c *Client) start(logPath string) (<-chan error, error) {
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	// No context and a session of its own: neither the agent's end nor its terminal's Ctrl-C may reach it.
	cmd := exec.CommandContext(context.Background(), c.Command[0], append(slices.Clone(c.Command[1:]), c.Dir)...)
	cmd.Dir, cmd.Stderr, cmd.Env = "/", log, append(os.Environ(), "GOMAXPROCS=2")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if c.UserNamespace {
		sandbox.InUserNamespace(cmd.SysProcAttr, slices.Concat(sandbox.MountCapabilities, network.Capabilities)...)
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	return exited, nil
}

func (c *Client) follow(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for r := bufio.NewReader(conn); ; {
		update := &pb.KeeperUpdate{}
		if protodelim.UnmarshalFrom(r, update) != nil {
			break
		}
		c.Changed(c.absorb(conn, update))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, reply := range c.waiting {
		reply <- reconcile.ErrUnreachable
	}
	c.conn, c.waiting = nil, nil
}

func (c *Client) absorb(conn net.Conn, update *pb.KeeperUpdate) (directories []string, connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if connected = c.conn == nil; connected {
		c.conn, c.runs, c.keys, c.waiting = conn, map[string]*pb.Run{}, map[string][]string{}, map[uint64]chan error{}
		c.noMounts, c.noNetworks = !update.GetMounts(), !update.GetNetworks()
		c.noInputs, c.isolation = !update.GetInputs(), update.GetIsolation()
		c.noLayers, c.noFuse = !update.GetLayers(), update.GetNoFuse()
	}
	for _, run := range update.GetRuns() {
		l := run.GetLaunch()
		old := c.runs[l.GetKey()]
		if c.runs[l.GetKey()] = run; old == nil || old.GetEnded() != run.GetEnded() || old.GetUpAt() != run.GetUpAt() {
			directories = append(directories, l.GetDirectory())
		}
		for _, name := range []string{l.GetDirectory(), l.GetPlacement()} {
			if old == nil {
				c.keys[name] = append(c.keys[name], l.GetKey())
			}
		}
	}
	if reply := c.waiting[update.GetId()]; reply != nil {
		delete(c.waiting, update.GetId())
		if update.GetError() == "" {
			reply <- nil
		} else {
			reply <- refusal{update.GetError(), syscall.Errno(update.GetErrno())}
		}
	}
	return directories, connected
}

// Fault says why there is no supervisor, if one cannot be started.
func (c *Client) Fault() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fault
}

// Mounts reports whether the supervisor that was last reached can give a launch its view.
func (c *Client) Mounts() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.noMounts
}

// Layers reports whether that supervisor can show layers, and why only whole ones, if so.
func (c *Client) Layers() (can bool, noFuse string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.noLayers, c.noFuse
}

// Runs returns the runs that pass. current is false while the supervisor is out of reach, when they may be out of date.
func (c *Client) Runs(keep func(*pb.Run) bool) (runs []*pb.Run, current bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for run := range maps.Values(c.runs) {
		if keep(run) {
			runs = append(runs, run)
		}
	}
	return runs, c.conn != nil
}

// RunsOf is Runs for those in one directory, and those of a placement that are still going elsewhere.
func (c *Client) RunsOf(directory, placement string) (runs []*pb.Run, current bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range c.keys[directory] {
		runs = append(runs, c.runs[key])
	}
	for _, key := range c.keys[placement] {
		if run := c.runs[key]; !run.GetEnded() && run.GetLaunch().GetDirectory() != directory {
			runs = append(runs, run)
		}
	}
	return runs, c.conn != nil
}

// call cannot be cancelled: its caller must not go on without knowing what became of a launch.
func (c *Client) call(req *pb.KeeperRequest) error {
	reply := make(chan error, 1)
	c.mu.Lock()
	conn := c.conn
	if conn != nil && c.noNetworks && req.GetLaunch().GetNetwork() != nil {
		c.mu.Unlock()
		return errNoNetworks
	}
	if conn != nil && c.noInputs && req.GetLaunch().GetInput() != pb.Input_INPUT_UNSPECIFIED {
		c.mu.Unlock()
		return errNoInputs
	}
	if conn != nil {
		c.lastID++
		req.Id, c.waiting[c.lastID] = c.lastID, reply
	}
	c.mu.Unlock()
	if conn == nil {
		return reconcile.ErrUnreachable
	}
	c.writing.Lock()
	if _, err := protodelim.MarshalTo(conn, req); err != nil {
		_ = conn.Close() // The reader then fails every call that waits.
	}
	c.writing.Unlock()
	return <-reply
}

// Launch starts a command. When it returns without an error, Runs has it.
func (c *Client) Launch(launch *pb.Launch) error {
	launch.Id = rand.Text()
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Launch{Launch: launch}})
}

// Stop begins to stop a run. why follows the guest's name, as in "was stopped".
func (c *Client) Stop(key, why string) error { return c.End(&pb.StopRun{Key: key, Why: why}) }

// End is Stop with all its choices.
func (c *Client) End(stop *pb.StopRun) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Stop{Stop: stop}})
}

// StopAll stops the living runs that pick chooses, and returns once it chooses none.
func (c *Client) StopAll(ctx context.Context, why string, pick func([]*pb.Run) []*pb.Run) error {
	for c.Fault() == nil {
		if runs, current := c.Runs(reconcile.Living); current {
			if runs = pick(runs); len(runs) == 0 {
				return nil
			}
			for _, run := range runs {
				if run.GetStopAt() == 0 {
					_ = c.Stop(reconcile.KeyOf(run), why) // The next round tries again.
				}
			}
		}
		if !bus.Pause(ctx, eagerTick) {
			return ctx.Err()
		}
	}
	return c.Fault()
}

// Park sets how far a run is parked. With nil, it carries on.
func (c *Client) Park(key string, parking *pb.Parking) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Park{Park: &pb.Park{Key: key, Parking: parking}}})
}

// Limit changes a run's limit on memory. Zero lifts it.
func (c *Client) Limit(key string, bytes uint64) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Limit{Limit: &pb.Limit{Key: key, MemoryBytes: bytes}}})
}

// Renew sets the end of some runs' leases.
func (c *Client) Renew(keys []string, until time.Duration) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Renew{Renew: &pb.Renew{Keys: keys, Until: int64(until)}}})
}

// Throttle holds some runs still for a moment. It promises nothing, and gives way to a stop, a freeze or a parking.
func (c *Client) Throttle(keys []string, until time.Duration) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Hush{Hush: &pb.Renew{Keys: keys, Until: int64(until)}}})
}

// Freeze holds a run still until Thaw, or at the latest until the given time.
func (c *Client) Freeze(key string, until time.Duration) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Freeze{Freeze: &pb.Freeze{Key: key, Until: int64(until)}}})
}

// Thaw fails if the run has not been frozen all the while.
func (c *Client) Thaw(key string) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Thaw{Thaw: key}})
}

// Forget drops runs that have ended.
func (c *Client) Forget(keys ...string) error {
	err := c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Forget{Forget: &pb.Forget{Keys: keys}}})
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range keys {
		l := c.runs[key].GetLaunch()
		if err != nil || !c.runs[key].GetEnded() {
			continue
		}
		delete(c.runs, key)
		for _, name := range []string{l.GetDirectory(), l.GetPlacement()} {
			if c.keys[name] = slices.DeleteFunc(c.keys[name], func(s string) bool { return s == key }); len(c.keys[name]) == 0 {
				delete(c.keys, name)
			}
		}
	}
	return err
}
