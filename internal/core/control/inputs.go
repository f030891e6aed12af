package control

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/assign"
	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// SweepEvery is how often timers are looked at. Call Step at least this often.
const SweepEvery = 100 * time.Millisecond

// Input is something that has arrived: a Beat, Sample, Write, Published, EventBacklog or Regrace.
type Input interface{ input() }

// Clock is the time of a step.
type Clock = commit.Clock

// Beat is a member's beat, and when it arrived. Its reply is a BeatReply.
type Beat liveness.Beat

// Sample is a member's load.
type Sample struct {
	Member string
	Sample *pb.Sample
}

// Write is a request to change the document. Its reply is a WriteReply.
type Write struct {
	Caller  string
	Request WriteRequest
}

// WriteRequest is any request that carries a key.
type WriteRequest interface {
	proto.Message
	GetKey() string
}

// PluginSync is a write by a plugin's program. Its reply is a PluginSyncReply.
type PluginSync struct{ *pb.PluginSync }

// GetKey is empty, since the exchange numbers its own requests and needs no receipts.
func (PluginSync) GetKey() string { return "" }

// Published says that the events of every commit up to this version are in the stream.
type Published struct{ Version uint64 }

// Regrace says that the leader was slow, stalled or cut off since its last step, and so may have missed beats.
type Regrace struct{}

// EventBacklog names the keyspaces that make events faster than their old ones can be deleted.
type EventBacklog struct{ Keyspaces []string }

func (Beat) input()         {}
func (Sample) input()       {}
func (Write) input()        {}
func (Published) input()    {}
func (Regrace) input()      {}
func (EventBacklog) input() {}

// Reply answers one input. Both fields are nil for an input that gets no answer.
type Reply struct {
	Message proto.Message
	Err     error
}

// Output is what a step decided.
type Output struct {
	// Changes is one commit, ending with the head, or is empty.
	Changes []fleet.Change
	// Outbox holds the commit's events, and is among its changes.
	Outbox *pb.Outbox
	// Replies has an entry for each input that was taken. The rest belong in the next step.
	Replies    []Reply
	Deliveries []assign.Delivery
	// More is set when work was left over for want of room in the commit.
	More bool
}
