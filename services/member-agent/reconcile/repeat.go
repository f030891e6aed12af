package reconcile

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Repeater shortens the beats that have no news, which in a large fleet are nearly all that a leader reads.
type Repeater struct{ taken *pb.Beat }

// Shorten returns what to send for a beat. Its reports must always come in the same order.
func (r *Repeater) Shorten(beat *pb.Beat) *pb.Beat {
	number := beat.GetNumber()
	beat.Number = r.taken.GetNumber()
	same := proto.Equal(r.taken, beat)
	if beat.Number = number; !same {
		return beat
	}
	return &pb.Beat{Run: beat.GetRun(), Number: number, Repeats: r.taken.GetNumber()}
}

// Answered notes what came of a beat. It reports whether to beat again at once, in full. Only a refusal calls for that:
// while there is no leader, a fleet's full beats would be in the way of the next one.
func (r *Repeater) Answered(sent *pb.Beat, err error) (again bool) {
	switch repeated := sent.GetRepeats() != 0; {
	case repeated && fleet.CodeOf(err) != 0:
		r.taken = nil
		return true
	case !repeated && err == nil && sent.GetNumber() > r.taken.GetNumber():
		r.taken = sent
	}
	return false
}

// AnswerWithin is how long a beat waits for its answer.
const AnswerWithin = 2 * time.Second

// Retries repeats a beat that finds no leader soon, and then less and less so, since a large fleet would swamp its
// next leader.
type Retries struct{ wait time.Duration }

// After says how soon to beat again, if that is before the next beat is due anyway.
func (r *Retries) After(answered bool) (time.Duration, bool) {
	if r.wait = min(max(2*r.wait, fleet.BeatEvery/10), fleet.BeatEvery); answered {
		r.wait = 0
	}
	return r.wait, r.wait > 0 && r.wait < fleet.BeatEvery
}
