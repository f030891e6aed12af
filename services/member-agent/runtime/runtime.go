//go:build linux

// Package runtime starts, stops, parks, dumps and restores guests. It is the reconcile.Runtime of a real machine: it
// describes each launch, and leaves the rest to the supervisor, the sandbox, CRIU and the enforcer.
package runtime

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/private"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/upload"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const (
	pausedAtMost = 30 * time.Second
	// jitVariable is where GitHub's runner looks for its configuration. An argument would show it to the whole machine.
	jitVariable = "ACTIONS_RUNNER_INPUT_JITCONFIG"
)

// Machine is what all of a member's guests are run with.
type Machine struct {
	Name       string
	CPUs       []int
	PortRange  *pb.PortRange
	Users      *Users
	Supervisor *supervisor.Client
	Enforcer   *enforce.Enforcer
	CRIU       *criu.Support
	Leader     Leader
	// Incarnation is that of the fleet that the member obeys.
	Incarnation func() string
	Finder      proc.Finder
	Layers      Layers

	privateFiles private.Finder
	// launching is held from the choice of ports until the supervisor has the run that shows them as taken.
	launching sync.Mutex
}

// Leader has what a launch needs and no member keeps.
type Leader interface {
	Secrets(context.Context, *pb.Spec) (map[string][]byte, error)
	// Register returns the configuration of a runner that has just been registered.
	Register(context.Context, *pb.Order) (string, error)
}

// FixedPaths reports whether guests here see their directories where they would on any other member.
func (m *Machine) FixedPaths() bool {
	return m.Users.Confinement.GetNamespaces() && m.Supervisor.Mounts()
}

// SeenAt is the path at which a spec's commands see their directory, or "" if that is its real one.
func (m *Machine) SeenAt(spec *pb.Spec) string {
	if m.FixedPaths() {
		return sandbox.Workdir(spec.GetWorkdir())
	} else if fleet.MobilityOf(spec).Insists {
		return sandbox.WorkPath
	}
	return ""
}

// Processes lists those of some runs.
func (m *Machine) Processes(runs ...*pb.Run) (pids []int, err error) {
	if len(runs) == 0 {
		return nil, nil
	}
	found, err := m.Finder.Find()
	for _, run := range runs {
		pids = append(pids, found[proc.Tag(run.GetTag())]...)
	}
	return pids, err
}

// Connect dials in a guest's network. It returns nil if nothing listens there, whatever the cause.
func (m *Machine) Connect(ctx context.Context, guest *pb.Run, to netip.AddrPort, within time.Duration) *net.TCPConn {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	tcp, _ := m.Supervisor.Dial(ctx, guest.GetLaunch(), to)
	return tcp
}

// Guest runs the commands of one directory.
type Guest struct {
	*Machine
	Dir        *workdir.Dir
	reconciler *reconcile.Reconciler
	opened     atomic.Pointer[openedSecrets]
}

// openedSecrets are fetched once for each attempt, and kept only in memory.
type openedSecrets struct {
	attempt uint32
	values  map[string][]byte
}

// Open returns the runtime of a reconciler, with its directory.
func (m *Machine) Open(r *reconcile.Reconciler, files *workdir.Member) *Guest {
	g := &Guest{Machine: m, reconciler: r}
	g.Dir = files.Open(r.Name, g)
	return g
}

// GuestOf returns what Open has given a reconciler.
func GuestOf(r *reconcile.Reconciler) *Guest {
	g, _ := r.Runtime.(*Guest)
	return g
}

// Job is what the directory is being used for just now.
func (g *Guest) Job() workdir.Job { return g.reconciler.View() }

// Say tells users what the work is waiting for.
func (g *Guest) Say(format string, args ...any) { g.reconciler.Say(format, args...) }

// Writing lists the files that the directory's processes have open for writing.
func (g *Guest) Writing() (files content.Writers, complete bool) {
	v := g.reconciler.View()
	if v.Kept != nil {
		v.Alive = append(v.Alive, v.Kept)
	}
	pids, err := g.Processes(v.Alive...)
	files, complete = proc.Writing(pids)
	return files, complete && err == nil
}

// Prepare does all the waiting for other machines, which must not be done while other guests wait for ports.
func (g *Guest) Prepare(ctx context.Context, v reconcile.View) error {
	if _, err := g.secrets(ctx, v); err != nil {
		return err
	}
	if _, err := g.Dir.Item(ctx, v); err != nil {
		return err
	}
	if _, err := g.AwaitLayers(ctx, v); err != nil {
		return err
	}
	if err := g.awaitHidden(ctx, v); err != nil {
		return err
	}
	// The leader chose by a sample that is a second old.
	if err := g.Enforcer.Refresh(ctx, v.Order.GetGpus()); err != nil {
		return errors.Join(reconcile.ErrAgain, err)
	}
	return nil
}

func (g *Guest) secrets(ctx context.Context, v reconcile.View) (map[string][]byte, error) {
	if len(v.Spec.GetSecrets()) == 0 {
		return nil, nil
	}
	if known := g.opened.Load(); known != nil && known.attempt == v.Order.GetAttempt() {
		return known.values, nil
	}
	values, err := g.Leader.Secrets(ctx, v.Spec)
	if err == nil {
		g.opened.Store(&openedSecrets{v.Order.GetAttempt(), values})
	}
	return values, err
}

// Start launches a guest, a setup or a ready check.
func (g *Guest) Start(ctx context.Context, v reconcile.View, c reconcile.Command) (key string, err error) {
	if c.Kind == pb.RunKind_RUN_KIND_GUEST {
		return g.Restore(ctx, v, nil, c.Permit)
	}
	var ports []uint32
	if c.Kind == pb.RunKind_RUN_KIND_CHECK {
		ports = v.Guest.GetLaunch().GetPorts()
	}
	l, err := g.Describe(ctx, v, c, ports)
	switch {
	case err != nil:
		return "", err
	case c.Kind == pb.RunKind_RUN_KIND_CHECK:
		l.LogSubject, l.Stop = "", &pb.Stop{Signal: "KILL", Grace: durationpb.New(0)}
		return l.GetKey(), g.Supervisor.Launch(l)
	default:
		l.StdoutToStderr = c.Dir != ""
		return g.handOver(l, "could not start its setup")
	}
}

// Restore launches the guest from a dump or, given none, by its command.
func (g *Guest) Restore(
	ctx context.Context, v reconcile.View, dump *pb.Image, permit reconcile.Permit,
) (string, error) {
	var config string
	var err error
	// A runner is registered as late as can be.
	if v.Spec.GetPool() != "" {
		g.Say("waits for the warm-pool service to register it")
		if config, err = g.Leader.Register(ctx, v.Order); err != nil {
			return "", err
		}
	}
	before := g.stillLent(v.LastGuest.GetLaunch().GetPorts())
	if dump != nil {
		before = dump.GetPorts()
	}
	ports, release, err := g.reservePorts(ctx, v.Spec.GetNeeds().GetPorts(), before, masterPort(v.Order))
	if err != nil {
		return "", err
	}
	defer release()
	l, err := g.Describe(ctx, v, reconcile.Command{Kind: pb.RunKind_RUN_KIND_GUEST}, ports)
	if err != nil {
		return "", err
	}
	if l.MasterPort = masterPort(v.Order); config != "" {
		l.Env, l.Masked = append(l.Env, jitVariable+"="+config), append(l.Masked, []byte(config))
	}
	if v.Spec.GetBatch().GetStage() == fleet.PlanStage {
		l.StdoutFile = upload.PlanFile(g.Dir)
	}
	lease, err := permit()
	if l.LeaseUntil = int64(lease); err == nil && dump != nil {
		err = g.addDump(ctx, l, v, dump)
	}
	if err != nil {
		return "", err
	}
	return g.handOver(l, "could not start")
}

// handOver launches what may be the first process to write to the directory since it was filled.
func (g *Guest) handOver(l *pb.Launch, failure string) (key string, err error) {
	if l.GetPath() == g.Dir.Work {
		g.Dir.Tree.Lend()
	}
	if err := g.Supervisor.Launch(l); err != nil {
		return "", fmt.Errorf("%s: %w", failure, err)
	}
	return l.GetKey(), nil
}

// Stop begins to stop a run.
func (g *Guest) Stop(stop *pb.StopRun) error { return g.Supervisor.End(stop) }

// Pause has the supervisor end the pause by itself, in case the agent never does.
func (g *Guest) Pause(run *pb.Run) (resume func() error, err error) {
	key := reconcile.KeyOf(run)
	return func() error { return g.Supervisor.Thaw(key) }, g.Supervisor.Freeze(key, proc.Now()+pausedAtMost)
}

// Accepts tries each of the guest's loopback addresses.
func (g *Guest) Accepts(ctx context.Context, guest *pb.Run, port uint32) bool {
	for _, host := range network.Loopbacks {
		if conn := g.Connect(ctx, guest, netip.AddrPortFrom(host, uint16(port)), time.Second); conn != nil {
			return conn.Close() == nil
		}
	}
	return false
}
