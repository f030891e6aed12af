package availability

import (
	"slices"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const day = 24 * time.Hour

var monday = time.Date(2030, 1, 7, 0, 0, 0, 0, time.UTC)

type watch struct {
	*Outlook
	m *pb.Member
}

func newWatch() watch {
	facts := &pb.Facts{Gpus: []*pb.Gpu{{Uuid: "a"}, {Uuid: "b"}}}
	w := watch{NewOutlook(new(monday)), &pb.Member{Name: "m", State: pb.MemberState_MEMBER_STATE_UP, Facts: facts}}
	w.Note(w.m)
	return w
}

// visit sets a flag of the member's record for a while.
func (w watch) visit(flag *bool, from, lasts time.Duration) {
	for _, at := range []time.Duration{from, from + lasts} {
		*w.now, *flag = monday.Add(at), !*flag
		w.Note(w.m)
	}
}

func (w watch) at(at time.Duration, gpus int, length time.Duration) float64 {
	*w.now = monday.Add(at)
	return w.Visits(w.m, gpus, length)
}

func TestAPartTimersDaysAndHoursAreLearned(t *testing.T) {
	w := newWatch()
	for week := range 3 {
		for weekday := range 3 {
			w.visit(&w.m.Busy, time.Duration(7*week+weekday)*day+9*time.Hour, 8*time.Hour)
		}
	}
	const fourth = 21 * day
	sunday := w.at(fourth-day+7*time.Hour, 0, 4*time.Hour)
	night, morning := w.at(fourth, 0, 8*time.Hour), w.at(fourth+7*time.Hour, 0, 4*time.Hour)
	friday := w.at(fourth+4*day+7*time.Hour, 0, 4*time.Hour)
	if night > 0.01 || morning < 1 || friday > morning/4 || sunday > friday/2 {
		t.Errorf("it expects %g visits at night, %g on Monday morning, %g on Friday's and %g on Sunday's",
			night, morning, friday, sunday)
	}
	if later := w.at(fourth+28*day+7*time.Hour, 0, day); later != 0 {
		t.Errorf("four weeks on it still expects %g", later)
	}
}

func TestAVisitToACardMattersOnlyToGPUWork(t *testing.T) {
	w := newWatch()
	w.visit(&w.m.Facts.Gpus[0].OwnerHas, 10*time.Minute, 10*time.Minute)
	if early := w.at(59*time.Minute, 1, day); early != 0 {
		t.Errorf("in the first hour it expects %g", early)
	}
	if none, one, two := w.at(day, 0, day), w.at(day, 1, day), w.at(day, 2, day); none != 0 || one == 0 || two != 2*one {
		t.Errorf("it expects %g with no GPU, %g with one and %g with two", none, one, two)
	}
	w.m.Facts.Gpus = w.m.Facts.Gpus[1:]
	if w.Note(w.m); len(w.m.GetVisits()) != 0 {
		t.Errorf("it keeps %v of a card that is gone", w.m.GetVisits())
	}
}

func TestVisitsStayFewAndInOrder(t *testing.T) {
	w := newWatch()
	w.visit(&w.m.Busy, time.Minute, 30*time.Second)
	if got := w.m.GetVisits()[0].GetMinutes(); len(got) != 0 {
		t.Errorf("half a minute left %v", got)
	}
	for hour := range 3 * maxVisits {
		w.visit(&w.m.Busy, time.Duration(hour+1)*time.Hour, 30*time.Minute)
	}
	// Those that were dropped must not make the member look quieter.
	if rate := w.at((3*maxVisits+1)*time.Hour, 0, time.Hour); rate < 1.9 || rate > 2.1 {
		t.Errorf("it expects %g visits in a free hour, and there were two", rate)
	}
	w.visit(&w.m.Busy, time.Hour, time.Hour)
	if got := w.m.GetVisits()[0].GetMinutes(); len(got) > 2*maxVisits || len(got)%2 != 0 || !slices.IsSorted(got) {
		t.Errorf("after the clock was set back it has %v", got)
	}
}
