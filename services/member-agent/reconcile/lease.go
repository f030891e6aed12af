package reconcile

import (
	"cmp"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Older reports whether a comes before b. Positions in different incarnations do not compare.
func Older(a, b *pb.Mark) bool {
	return a.GetIncarnation() == b.GetIncarnation() &&
		cmp.Or(cmp.Compare(a.GetEpoch(), b.GetEpoch()), cmp.Compare(a.GetVersion(), b.GetVersion())) < 0
}

func sameTerm(a, b *pb.Mark) bool {
	return a.GetIncarnation() == b.GetIncarnation() && a.GetEpoch() == b.GetEpoch()
}

// Lease is how long exclusive guests may run, on a clock that counts sleep.
type Lease struct{ Until, Length time.Duration }

// Good reports whether enough of it is left to start a guest on.
func (l Lease) Good(now time.Duration) bool { return l.Until-now > fleet.BeatEvery+fleet.BeatEvery/2 }

// Renew takes the answer to a beat, unless the leader has orders that are yet to be applied. The lease counts from
// the beat's sending, which is before the leader heard it, so it ends no later than the leader thinks.
func (l *Lease) Renew(reply *pb.BeatReply, applied *pb.Mark, sentAt time.Duration) bool {
	position, length := reply.GetMark(), reply.GetLease().AsDuration()
	current := sameTerm(position, applied) && !Older(applied, position)
	if !current || sentAt < l.Until-l.Length {
		return false
	}
	*l = Lease{sentAt + length, length}
	return true
}
