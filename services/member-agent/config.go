// Package agent lends a machine: it beats, samples, runs guests through its keeper, and carries their directories.
//
// It decides nothing about placement. It holds the newest assignment that it has seen, and a worker for each
// directory does what package plan says until the directory matches its order. Stopping the agent stops no guest.
package agent

import (
	"log/slog"

	"github.com/sublet/sublet/internal/bus"
)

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
	// Release is this build's version.
	Release string
	// KeeperCommand runs Keep, given a directory as a last argument.
	KeeperCommand []string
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
