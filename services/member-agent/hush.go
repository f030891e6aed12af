//go:build linux

package agent

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Idle priority is a small weight and not none. It is given to each guest's session, while all of an owner's job shares one session's,
// so a job on every core loses more the more guests there are. Guests that want CPU then stand still for most of each second.
const (
	// Above wantsAll the owner would use whatever guests leave. From mayWantAll that is found out by trying, now and then.
	wantsAll, mayWantAll = 0.9, 0.45
	noRoom               = 0.95
	tryEvery             = time.Minute
	hushFor              = fleet.BeatEvery * 19 / 20
	// hungryFor covers the seconds in which a hushed guest gets less than the clock's tick.
	hungryFor = 10 * time.Second
)

// husher belongs to the goroutine that samples.
type husher struct {
	tryAt  time.Duration
	usedAt map[string]time.Duration
}

// choose returns the runs that are to stand still after this sample. Work with a port is spared, since someone may be waiting for its answer.
func (h *husher) choose(now time.Duration, s *pb.Sample, runs []*pb.Run, uses map[proc.Tag]*pb.GuestUse) (keys []string) {
	usedAt := map[string]time.Duration{}
	for _, run := range runs {
		l := run.GetLaunch()
		at, known := h.usedAt[l.GetKey()]
		if uses[proc.Tag(run.GetTag())].GetCores() > 0 {
			at, known = now, true
		}
		if known && now-at < hungryFor && len(l.GetPorts()) == 0 && !isExec(run) {
			usedAt[l.GetKey()], keys = at, append(keys, l.GetKey())
		}
	}
	h.usedAt = usedAt
	switch owner := s.GetCpuOwner(); {
	case owner >= wantsAll:
		return keys
	case owner >= mayWantAll && owner+s.GetCpuGuests()+s.GetCpuSublet() >= noRoom && now >= h.tryAt && len(keys) > 0:
		h.tryAt = now + tryEvery
		return keys
	}
	return nil
}
