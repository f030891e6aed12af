package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Host is all that a member's reconcilers can reach. The agent gives them the machine, and the simulation a model.
type Host struct {
	// Name is the member's, and BootID that of this boot of its machine.
	Name, BootID string
	// OwnerName is the user whose work runs unconfined here, with OwnerPrivilege.
	OwnerName      string
	OwnerPrivilege pb.Privilege
	// Restores reports whether confined guests can be dumped and restored here.
	Restores func() bool

	Scheduler  Scheduler
	Fleet      Fleet
	Disk       Disk
	Supervisor Supervisor
	Owner      Owner
	// Open gives a new reconciler its directory. It does no I/O.
	Open func(*Reconciler) (Runtime, Store, Dumps)
	// Removed is called when a directory has gone, and its runs can be forgotten.
	Removed func()
	// Passing reports whether an error is worth another try soon, and DiskFull whether it is for want of room.
	Passing, DiskFull func(error) bool
	// Within puts a context into the trace of an order's move, and Span begins a span there.
	Within func(ctx context.Context, traceparent string) context.Context
	Span   func(ctx context.Context, name string, order *pb.Order) (context.Context, EndSpan)
	Log    *slog.Logger
}

// EndSpan ends a span with its result.
type EndSpan = func(error, ...attribute.KeyValue)

// Scheduler is the only way in which this package tells the time, waits, or does two things at once.
type Scheduler interface {
	// Now is on a clock that counts sleep.
	Now() time.Duration
	Wall() time.Time
	// Wait returns when the signal, which may be nil, is raised or the time is up. It reports whether ctx is alive.
	Wait(ctx context.Context, signal wake.Signal, most time.Duration) bool
	Go(func())
}

// Urgency is how soon the leader should hear some news.
type Urgency int

// News goes out at once, after the beats that are in flight, or a moment later so that it can share a beat.
const (
	AtOnce Urgency = iota
	InTurn
	Soon
)

// Fleet is the other end of the bus.
type Fleet interface {
	Spec(context.Context, *pb.Order) (*pb.Spec, error)
	// Tell asks for a beat, and never blocks.
	Tell(Urgency)
	// AwaitOutput returns once all that a directory's runs have printed is stored.
	AwaitOutput(ctx context.Context, directory string)
}

// Disk is what a member keeps outside its directories.
type Disk interface {
	Directories() ([]string, error)
	RecordNewest(*pb.Mark) error
	// BelowFloor reports whether less is free than the owner is promised.
	BelowFloor() bool
}

// Supervisor is the parent of all of a member's runs.
type Supervisor interface {
	// Runs returns those that pass. current is false while it is out of reach, when they may be out of date.
	Runs(keep func(*pb.Run) bool) (runs []*pb.Run, current bool)
	// RunsOf is Runs for those in one directory, and those of a placement that are still going elsewhere.
	RunsOf(directory, placement string) (runs []*pb.Run, current bool)
	Renew(keys []string, until time.Duration) error
	// Limit changes a run's limit on memory.
	Limit(key string, bytes uint64) error
	// Forget drops runs that have ended, so that their keys can be launched again.
	Forget(keys ...string) error
}

// Owner says where the machine's owner, or a shortage, is in a guest's way.
type Owner interface {
	Hold(directory string, wants *pb.Allowance) Hold
	// Yield returns nil unless a run is parked, or on its way there or back.
	Yield(*pb.Run) *pb.Yield
	// SetRest says how long a card rests after its owner has used it.
	SetRest(time.Duration)
}

// Hold is what keeps a guest from starting. The zero value is nothing.
type Hold struct {
	Kind HoldKind
	// Why reads after "as".
	Why string
}

// HoldKind says what would end a hold.
type HoldKind int

// The kinds of hold.
const (
	NotHeld HoldKind = iota
	// Withheld means that the member does not offer what the guest needs.
	Withheld
	// Occupied means that other guests are in the way, and are likely to be leaving.
	Occupied
	// Evicted is a shortage that this guest has to give way to, or has been stopped for.
	Evicted
)

// Runtime acts on the processes of one directory.
type Runtime interface {
	// Prepare fetches whatever a guest needs besides its directory. It may take long, and the owner is asked after it.
	Prepare(context.Context, View) error
	// Start launches a command, and returns the key of its run. Launching a key again changes nothing.
	Start(context.Context, View, Command) (key string, err error)
	// Stop begins to stop a run.
	Stop(*pb.StopRun) error
	// Pause holds a guest still for a moment, on its cards. resume fails if it has run meanwhile.
	Pause(*pb.Run) (resume func() error, err error)
	// Park holds a live process, takes it off its cards, and returns once it stands still.
	Park(context.Context, *pb.Run) error
	// Hold keeps a parked process for good or, given no hold, lets it carry on.
	Hold(*pb.HoldRun) error
	// PreDump copies a running process's memory for a move's last dump to build on. It may decline, with an error.
	PreDump(context.Context, View) error
	// Dump writes a parked process to disk, and leaves it parked.
	Dump(context.Context, View) error
	// Misfit says why a dump could not be restored on this member, or returns nil.
	Misfit(View, *pb.Image) (*pb.Misfit, error)
	// Restore is Start for a guest that carries on from a dump. It is up once its run has an up_at.
	Restore(context.Context, View, *pb.Image, Permit) (key string, err error)
	// Accepts reports whether a guest takes connections on a port.
	Accepts(ctx context.Context, guest *pb.Run, port uint32) bool
}

// Command is one of a spec's commands.
type Command struct {
	Kind pb.RunKind
	// Dir is set for a setup that runs outside the working directory.
	Dir string
	// Permit is set for a guest.
	Permit Permit
}

// Permit is asked last of all before a guest is launched. The lease is 0 for one that needs none.
type Permit func() (leaseUntil time.Duration, err error)

// Store keeps one directory: its record, and the guest's files.
type Store interface {
	// ReadRecord returns an empty one if there is none.
	ReadRecord() (*pb.DirectoryRecord, error)
	WriteRecord(*pb.DirectoryRecord) error
	// Missing reports that the guest's files are not there at all.
	Missing() bool
	Remove(context.Context) error
	Close()

	// CopyAhead copies roughly from a source whose guest runs on, and FollowDump from its last dump until ctx ends.
	// fits is asked about the first dump, before any files are copied.
	CopyAhead(ctx context.Context, v View, fits func() error) error
	FollowDump(context.Context, View)
	// Fill gives the directory its whole first content, and Persist makes that outlast a power cut.
	Fill(context.Context, View) error
	Persist() error
	// Stage fetches newly shipped code and touches nothing. Apply needs no bus, and can be repeated.
	Stage(context.Context, View) error
	Apply(context.Context) (keptFiles []string, err error)
	Unstage() error
	// SetUpOnce returns once a subtask's setup has finished on this member. It calls run if nobody else has.
	SetUpOnce(ctx context.Context, v View, run RunSetup) error

	// BeforeStart and BeforeStop note what Rewind needs, which takes back the files that a stop has left unfinished.
	BeforeStart(context.Context, View) error
	BeforeStop(context.Context, View)
	Rewind(context.Context, View) (*pb.Interruption, error)
	// Repeats reports, once, that a guest has begun again among an earlier attempt's files.
	Repeats() bool
	// LastWritten is when the newest file was, as far as can be seen.
	LastWritten() time.Time

	// Snapshot stores the directory as it is under hold, and with live its dump too. It gives up at v.TimeLeft.
	Snapshot(ctx context.Context, v View, live bool, hold HoldStill) (*pb.Snapshot, error)
	// Collect stores what a subtask has left, and names that in its outcome. note is added to how it ended.
	Collect(context.Context, View, *pb.Outcome) (note string, err error)
	// Tidy is called when there is nothing else to do.
	Tidy(View)
	// Describe adds the progress of its copies to a report, and the time that a stop would lose.
	Describe(View, *pb.Report)
}

// RunSetup runs a task's setup in dir. Unless that is already going, it first has prepare put the shipped code there.
type RunSetup = func(dir string, prepare func(context.Context) error) error

// HoldStill makes a guest stand still until release is called. If it fails, there is nothing to release.
type HoldStill = func() (release func() error, err error)

// Dumps keeps a directory's dump. That is current if nothing has run in the directory since it was taken.
type Dumps interface {
	// Describe returns nil if there is none.
	Describe() (*pb.Image, error)
	Current() bool
	MarkCurrent() error
	// Settle waits for a dump that is under way, and makes it no longer current.
	Settle() error
	Persist() error
	Clear() error
}

// The errors of a host that change what a reconciler does.
var (
	// ErrAgain marks a failure that passes.
	ErrAgain = errors.New("it is to be tried again")
	// ErrUnreachable means that a request may or may not have been carried out. The supervisor's runs will say which.
	ErrUnreachable = errors.New("the supervisor is out of reach")
	// ErrLost makes the leader give the placement a new directory.
	ErrLost = errors.New("lost its directory")
	// ErrNoRoom means that a write would pass the owner's floor or cap.
	ErrNoRoom = errors.New("the disk is short")
	// ErrPortTaken has a group form again with another port to meet at, which is no failure of the work's.
	ErrPortTaken = errors.New("could not start, as its group's port is taken")
	// ErrSetup is the failure of a setup's own command, which fails a whole task.
	ErrSetup = errors.New("failed in its setup")
)

// Unrestorable is a failure that is the dump's, and that a start from the directory would not meet.
type Unrestorable struct{ Err error }

func (u Unrestorable) Error() string { return u.Err.Error() }
