package reconcile

import (
	"context"
	"fmt"
	"testing"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestOnlyABeatThatWasTakenIsRepeated(t *testing.T) {
	var r Repeater
	silence, refusal := context.DeadlineExceeded, fleet.Refuse(fleet.Conflict, "no")
	for i, c := range []struct {
		why     string
		attempt uint32
		repeats uint64
		err     error
		again   bool
	}{
		{"the first", 1, 0, silence, false},
		{"none has been taken", 1, 0, nil, false},
		{"no news", 1, 2, nil, false},
		{"still none", 1, 2, nil, false},
		{"news", 2, 0, nil, false},
		{"no leader", 2, 5, silence, false},
		{"a new leader knows nothing of it", 2, 5, refusal, true},
		{"in full again", 2, 0, nil, false},
	} {
		number := uint64(i + 1)
		sent := r.Shorten(&pb.Beat{Run: "r", Number: number, Reports: []*pb.Report{{Attempt: c.attempt}}})
		if sent.GetNumber() != number || sent.GetRepeats() != c.repeats || (len(sent.GetReports()) == 0) != (c.repeats != 0) {
			t.Fatalf("%s: sent %v", c.why, sent)
		}
		if again := r.Answered(sent, c.err); again != c.again {
			t.Fatalf("%s: again is %v", c.why, again)
		}
	}
}

func TestRetriesSlowDownUntilALeaderAnswers(t *testing.T) {
	var r Retries
	var waits []string
	for _, answered := range []bool{false, false, false, false, false, false, true, false} {
		if wait, ok := r.After(answered); ok {
			waits = append(waits, wait.String())
		} else {
			waits = append(waits, "-")
		}
	}
	if got := fmt.Sprint(waits); got != "[100ms 200ms 400ms 800ms - - - 100ms]" {
		t.Error(got)
	}
}
