// Package owner keeps the terms on which a member is lent, and takes its owner's orders.
package owner

import (
	"log/slog"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Standing is what the owner's terms come to at this moment.
type Standing struct {
	// Withheld is "" while the machine is lent, and otherwise stable words that read after the member's name.
	Withheld string
	// Reclaimed says that the reason is a reclaim of the whole member.
	Reclaimed bool
	// Cards are the indexes of the GPUs that are reclaimed by themselves.
	Cards []int
	// Users are those whose work may run. Empty is everyone.
	Users []string
	// 0 is no cap, and no reserve.
	DiskBytes, GPUReserveBytes uint64
	// Evicted has the ids of the work that is kept away.
	Evicted []string
	// BookedFrom is when the next reclaim of the whole member begins, and CardsBookedFrom the next of only some GPUs.
	BookedFrom, CardsBookedFrom time.Time
	// NoHold and GPUIdle are as in the terms.
	NoHold  bool
	GPUIdle time.Duration
}

// NextBooked is when the next reclaim of any kind begins, or zero.
func (s Standing) NextBooked() time.Time {
	if s.BookedFrom.IsZero() || !s.CardsBookedFrom.IsZero() && s.CardsBookedFrom.Before(s.BookedFrom) {
		return s.CardsBookedFrom
	}
	return s.BookedFrom
}

// Guest is one run on the member. Run is unique, and State is "running", "parked" or how it ended.
type Guest struct {
	Run, User, Keyspace, Name, State string
	Index                            uint32
	Cards                            []int
	Started, Ended                   time.Time
	Command                          string
	// InTheWay is set until it stands still or has ended. Use is nil once it has, and until it has been measured.
	InTheWay bool
	Use      *pb.StayUse
}

// Config ties a server to its agent.
type Config struct {
	// Dir and Member are the member's directory and name.
	Dir, Member string
	// UIDs may give orders, besides root and the agent's own uid.
	UIDs []uint32
	// Cards are the indexes of the GPUs that it lends.
	Cards []int
	// Changed is called whenever the standing changes, and must not block.
	Changed func()
	// InTheWay says what has yet to be parked or stopped on these cards, or with nil on the whole member. It is polled.
	InTheWay func(cards []int) []string
	// DescribeCards adds what keeps GPUs from being lent. It may be nil.
	DescribeCards func(*pb.Loan)
	// Present says who is here now.
	Present func() []Guest
	Log     *slog.Logger
}
