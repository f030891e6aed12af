// Package availability keeps the times at which owners have taken their members back, and learns from them how likely
// work is to be disturbed. All that it learns from is in the members' records, so a new leader knows as much.
package availability

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// These bound a member's record.
const maxVisits, maxCards = 128, 16

func minuteOf(t time.Time) uint32 { return uint32(t.Unix() / 60) }

// Note brings the visits of a member whose record is being edited into line with the rest of it. To be down is a visit
// too, since an owner who switches a machine off at night disturbs its guests as much.
func (o *Outlook) Note(m *pb.Member) {
	if m.GetWatchedSince() == nil {
		m.WatchedSince = timestamppb.New(*o.now)
	}
	cards := m.GetFacts().GetGpus()
	m.Visits = slices.DeleteFunc(m.Visits, func(v *pb.Visits) bool {
		return v.GetGpu() != "" &&
			!slices.ContainsFunc(cards, func(card *pb.Gpu) bool { return card.GetUuid() == v.GetGpu() })
	})
	o.note(m, "", m.GetState() != pb.MemberState_MEMBER_STATE_UP || m.GetBusy() || m.GetFacts().GetWithheld() != "")
	for _, card := range cards[:min(len(cards), maxCards)] {
		if card.GetUuid() != "" {
			o.note(m, card.GetUuid(), card.GetOwnerHas())
		}
	}
}

func visitsOf(m *pb.Member, gpu string) *pb.Visits {
	if i := slices.IndexFunc(m.GetVisits(), func(v *pb.Visits) bool { return v.GetGpu() == gpu }); i >= 0 {
		return m.GetVisits()[i]
	}
	return nil
}

func (o *Outlook) note(m *pb.Member, gpu string, taken bool) {
	v := visitsOf(m, gpu)
	n, now := len(v.GetMinutes()), minuteOf(*o.now)
	if lasts := n%2 == 1; lasts == taken {
		return
	}
	if delete(o.learned, m.GetName()); v == nil {
		v = &pb.Visits{Gpu: gpu}
		m.Visits = append(m.Visits, v)
	}
	if n > 0 && now <= v.GetMinutes()[n-1] {
		// A visit within one minute is none, and two that so little parts are one. That also keeps the times in order
		// when the clock is set back.
		v.Minutes = v.GetMinutes()[:n-1]
		return
	}
	if v.Minutes = append(v.Minutes, now); len(v.GetMinutes()) > 2*maxVisits {
		v.KnownFrom, v.Minutes = v.GetMinutes()[1], v.GetMinutes()[2:]
	}
}
