// Package gpu describes graphics cards and their driver without naming a vendor.
package gpu

import "context"

// Card is one physical card.
type Card struct {
	UUID, Model string
	Index       int
	MemoryBytes uint64
	// Unified means that it has no memory of its own. MemoryBytes is then the host's.
	Unified bool
	// Devices lists every node under /dev that a process needs in order to use
	// this card, shared ones included.
	Devices []string
}

// Process is a process that has a context on a card.
type Process struct {
	PID int
	// MemoryBytes is zero if the driver does not say.
	MemoryBytes uint64
	// Graphics means that it draws, and computes no more than a desktop does.
	Graphics bool
}

// Use is one utilisation sample.
type Use struct {
	PID int
	// Share runs from 0 to 1.
	Share float64
}

// Reading is a card at one moment.
type Reading struct {
	UsedBytes uint64
	// Utilisation runs from 0 to 1.
	Utilisation float64
	Processes   []Process
	// Samples holds those that are new since the last Read of this card.
	Samples []Use
	// Unsampled means that the card never has any, so that their absence says nothing.
	Unsampled bool
	// Withdrawn says why no new process could use the card, though those that are on it carry on.
	Withdrawn string
	// Fault says why the card is unhealthy, in words that stay the same while
	// the cause does. It is empty for a healthy card.
	Fault string
}

// State is how far a process is from running on its cards.
type State int

const (
	// Running processes may launch work.
	Running State = iota
	// Locked processes launch nothing, but keep their memory on the card.
	Locked
	// Parked processes have had their card memory moved to the host's.
	Parked
)

func (s State) String() string {
	switch s {
	case Running:
		return "running"
	case Locked:
		return "locked"
	case Parked:
		return "parked"
	}
	return "unknown"
}

// Swap names a card, by UUID, and the one that takes its place.
type Swap struct{ Before, After string }

// Driver is safe for concurrent use. Every call returns when its context ends,
// but what it asked of the vendor's library may still take effect afterwards.
type Driver interface {
	Cards() []Card
	// Discover adds to Cards those that have appeared since.
	Discover(ctx context.Context) error
	Read(ctx context.Context, uuid string) (Reading, error)
	// WatchOpens calls opened whenever some process has opened a card, until ctx ends.
	WatchOpens(ctx context.Context, opened func()) error
	// Opener returns nil unless a process has got ready to compute, and is neither a monitor nor a part of a desktop.
	// Otherwise it says how many times over the process has opened each card that it may use, by UUID.
	Opener(pid int) map[string]int
	// Draws reports whether a process has loaded the vendor's libraries for graphics.
	Draws(pid int) bool
	// CanPark returns nil, or why processes cannot be parked. It is cheap, and
	// does not initialise the compute library.
	CanPark() error
	// Obstacle returns nil, or why this process cannot be parked. It does not
	// touch the process, which an attempt that fails may leave broken.
	Obstacle(pid int) error
	// Prepare initialises the compute library, once, even where nothing can be
	// parked. That is slow, so call it ahead of need.
	Prepare(ctx context.Context) error
	State(ctx context.Context, pid int) (State, error)
	// Lock takes a process from Running to Locked.
	Lock(ctx context.Context, pid int) error
	// Checkpoint takes a process from Locked to Parked.
	Checkpoint(ctx context.Context, pid int) error
	// Restore takes a process from Parked to Locked. With swaps, it is put on other cards than it was taken off.
	Restore(ctx context.Context, pid int, swaps ...Swap) error
	// Unlock takes a process from Locked to Running.
	Unlock(ctx context.Context, pid int) error
}

// DesktopBytes is more than a compositor, a terminal or a remote-desktop daemon holds. Drivers list those as computing,
// and an idle desktop would otherwise keep its card from being lent.
const DesktopBytes = 1 << 30
