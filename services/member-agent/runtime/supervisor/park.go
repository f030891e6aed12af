//go:build linux

package supervisor

import (
	"errors"
	"slices"
	"syscall"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// park records how a run stands, and stops or continues its processes to match. Unlike a freeze it has no end of its
// own: with no agent to say that the owner has left, the guest stays out of their way.
func (s *supervisor) park(r *run, parking *pb.Parking) error {
	if r == nil || r.GetEnded() {
		return nil
	}
	held := r.GetParking().GetStill() || r.pausedUntil != 0
	r.pausedUntil, r.frozen = 0, false
	r.setParking(parking)
	var err error
	switch {
	case r.GetParking().GetStill():
		err = r.holdStill()
	case held:
		err = r.carryOn()
	}
	r.thaw()
	if err != nil && r.GetParking() != nil {
		// The agent asks again.
		r.Parking.Still = held
	}
	// A full disk must not keep an owner waiting.
	if errRecord := s.note(r.Run); errRecord != nil {
		s.log.Error("cannot record a parking", "error", errRecord)
	}
	return err
}

// setParking leaves a run that is stopping only the list of what has to be put back on its cards.
func (r *run) setParking(parking *pb.Parking) {
	if r.Parking = parking; parking != nil && r.stopping() {
		r.Parking = &pb.Parking{
			GpuProcesses: parking.GetGpuProcesses(), GpuBytes: parking.GetGpuBytes(),
			GpusBefore: parking.GetGpusBefore(),
		}
	}
	switch now, parked := int64(proc.Now()), r.GetParking().GetWhy() != ""; {
	case parked && r.GetParkedAt() == 0:
		r.ParkedAt = now
	case !parked && r.GetParkedAt() != 0:
		r.ParkedAt, r.ParkedFor = 0, r.GetParkedFor()+max(now-r.GetParkedAt(), 0)
	}
}

// holdStill does not wait to see processes stop, which at idle priority can take long.
// With the signal pending, none starts another.
func (r *run) holdStill() error {
	signalled := map[int]bool{}
	for deadline := proc.Now() + freezeWithin; proc.Now() < deadline; {
		pids, err := r.processes()
		if pids = slices.DeleteFunc(pids, func(pid int) bool { return signalled[pid] }); len(pids) == 0 {
			return err
		}
		for _, pid := range pids {
			signalled[pid] = true
			r.signal(pid, syscall.SIGSTOP)
		}
	}
	return errors.New("the guest keeps starting processes")
}

func (r *run) carryOn() error { return r.signalAll((*run).processes, syscall.SIGCONT) }

func (r *run) signalAll(look func(*run) ([]int, error), signal syscall.Signal) error {
	pids, err := look(r)
	r.signalEach(pids, signal)
	return err
}

func (s *supervisor) throttle(keys []string, until time.Duration) {
	look := s.looker()
	for _, key := range keys {
		if r := s.runs[key]; r != nil && !r.GetEnded() && !r.stopping() && r.GetParking() == nil && !r.frozen &&
			!InCRIU(r.Run) && r.signalAll(look, syscall.SIGSTOP) == nil {
			r.pausedUntil = until
		}
	}
}
