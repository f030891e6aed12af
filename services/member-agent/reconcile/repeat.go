package reconcile

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Repeater shortens the beats that have no news, which in a large fleet are nearly all that a leader reads.
type Repeater struct {
	taken *pb.Beat
	// quiet is set while the leader lets beats go unanswered, and unasked counts those since the last that asked.
	quiet   bool
	unasked int
	crowded bool
}

// Quiet reports whether the leader lets the member be quiet.
func (r *Repeater) Quiet() bool { return r.quiet }

// Crowded reports whether the fleet was large at the last answer.
func (r *Repeater) Crowded() bool { return r.crowded }

// Hear notes the answer to a beat, or that there was none.
func (r *Repeater) Hear(reply *pb.BeatReply, err error) {
	if r.quiet = err == nil && reply.GetQuiet(); err == nil {
		r.crowded = reply.GetCrowded()
	}
}

// Prompted notes that a quiet beat had an answer, so that the next asks for one. It reports whether to beat at once.
func (r *Repeater) Prompted(err error) (again bool) {
	if r.quiet, again = false, fleet.CodeOf(err) != 0; again {
		r.taken = nil
	}
	return again
}

// CanWait reports whether a beat that found no leader need not be hurried. Thousands would only slow the takeover.
func (r *Repeater) CanWait(sent *pb.Beat) bool { return r.crowded && sent.GetRepeats() != 0 }

// Shorten returns what to send for a beat. Its reports must always come in the same order.
func (r *Repeater) Shorten(beat *pb.Beat) *pb.Beat {
	number := beat.GetNumber()
	beat.Number = r.taken.GetNumber()
	same := proto.Equal(r.taken, beat)
	if beat.Number = number; !same {
		r.quiet = false
		return beat
	}
	return r.Repeat(number)
}

// Repeat returns what to send for a beat that is known to say the same as the last that a leader took.
func (r *Repeater) Repeat(number uint64) *pb.Beat {
	quiet := r.quiet && r.unasked < fleet.QuietBeats
	if r.unasked++; !quiet {
		r.unasked = 0
	}
	return &pb.Beat{Run: r.taken.GetRun(), Number: number, Repeats: r.taken.GetNumber(), Quiet: quiet}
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
