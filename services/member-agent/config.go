// Package agent lends a machine. It beats and samples, and ties together the packages that do the rest: reconcile
// decides what to do about each directory, workdir fills it, runtime runs its guest, and enforce obeys the owner.
//
// It decides nothing about placement, and stopping it stops no guest.
package agent

import (
	"errors"
	"log/slog"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

// ErrExpelled ends an agent whose member is no longer one of the fleet.
// As the cause of its context's end, it also has the guests stopped.
var ErrExpelled = errors.New("this machine is no longer a member of the fleet")

// Config is how to run an agent. Its member's name is its identity's.
type Config struct {
	Identity bus.Identity
	// Dir holds the member's records and working directories.
	Dir string
	// CPUs are the lent cores, sorted.
	CPUs []int
	// MemoryBytes is how much memory is lent.
	MemoryBytes uint64
	Labels      map[string]string
	// LendsGPU chooses among the machine's cards. With nil, all are lent.
	LendsGPU func(gpu.Card) bool
	// Owner is the user whose work runs unconfined, and Login the account that it runs as, if not the agent's own.
	Owner, Login string
	// Shares are what confined guests may reach besides the system's files. Private directories, which include Dir,
	// are hidden even inside those.
	Shares  []*pb.Share
	Private []string
	// SharedPorts are those of the machine's loopback that guests may reach. With SharesAllPorts they run in its network.
	SharedPorts    []uint32
	SharesAllPorts bool
	// PortRange is what the owner has set aside for guests' ports, or nil.
	PortRange *pb.PortRange
	// UnixAccounts has a guest run as its user's own account, if an admin has named one.
	UnixAccounts bool
	// Enrolled says that the identity came by token.
	Enrolled bool
	// Release is this build's version.
	Release string
	// SupervisorCommand runs Supervise, given a directory as a last argument.
	SupervisorCommand []string
	// StopGuests has guests save and stop when the agent does, for a fleet that is shutting down whole.
	StopGuests bool
	Log        *slog.Logger
	// Ready is called once a leader knows the member and its load.
	Ready func()
}

// Machine is what there is to lend.
type Machine struct {
	CPUs        []int
	MemoryBytes uint64
}
