//go:build linux

package agent

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// lineage follows the fleet's incarnation. A new one comes from a backup and knows nothing of what has happened since,
// so it is obeyed only once it has been told what runs here.
type lineage struct {
	mu            sync.Mutex
	obeyed, heard string
	spared        []string
}

func (l *lineage) admits(a *pb.Assignment) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.obeyed == "" || l.obeyed == a.GetMark().GetIncarnation() || l.obeyed == a.GetAdopted()
}

func (l *lineage) obey(a *pb.Assignment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.obeyed, l.spared = a.GetMark().GetIncarnation(), a.GetSpared()
}

// hear reports whether a leader's answer is the first of a new incarnation.
func (l *lineage) hear(mark *pb.Mark) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := l.heard
	l.heard = cmp.Or(mark.GetIncarnation(), before)
	return l.heard != before && l.obeyed != "" && l.heard != l.obeyed
}

func (l *lineage) spares(directory string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.spared, directory)
}

func (a *agent) addHoldings(beat *pb.Beat) {
	l := &a.lineage
	l.mu.Lock()
	beat.Incarnation = l.obeyed
	wanted := len(l.spared) > 0 || l.obeyed != "" && l.heard != "" && l.heard != l.obeyed
	l.mu.Unlock()
	if !wanted {
		return
	}
	runs, current := a.keeper.Runs(func(run *pb.Run) bool { return run.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_GUEST })
	if !current {
		return
	}
	latest := map[string]*pb.Holding{}
	for _, run := range runs {
		if launch := run.GetLaunch(); launch.GetAttempt() > latest[launch.GetDirectory()].GetAttempt() {
			latest[launch.GetDirectory()] = &pb.Holding{
				Directory: launch.GetDirectory(), Placement: launch.GetPlacement(), Serial: launch.GetSerial(), Spec: launch.GetSpec(),
				Attempt: launch.GetAttempt(), Gpus: launch.GetAllowance().GetGpus(), Alive: living(run),
			}
		}
	}
	beat.Holdings = &pb.Holdings{}
	for _, name := range slices.Sorted(maps.Keys(latest)) {
		beat.Holdings.Directories = append(beat.Holdings.Directories, latest[name])
	}
}
