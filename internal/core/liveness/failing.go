package liveness

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Health is what a leader has seen of failures. A takeover forgets it, but not a pause that has begun.
type Health struct {
	*commit.Commit

	failures map[site][]failure
	// pauses counts those since the last success.
	pauses   map[site]uint32
	tasks    map[string]spread
	prunedAt time.Duration
}

// NewHealth has seen none.
func NewHealth(c *commit.Commit) *Health {
	return &Health{Commit: c, failures: map[site][]failure{}, pauses: map[site]uint32{}, tasks: map[string]spread{}}
}

// A member or a card that fails everything always has room, and so would be fed the whole queue. Most failures are the
// work's own, though, so only those of different users, with no success between them, count against a place.

const (
	// A place is failing after leastFailures in a row, of which leastOfOthers are not of the user who has most.
	leastFailures, leastOfOthers = 5, 2
	failuresLast                 = 30 * time.Minute
	// keptPerUser keeps one user's sweep from pushing out the others' failures, and keptFailures bounds them all.
	keptPerUser, keptFailures = 5, 100
	firstPause, maxPause      = time.Minute, 30 * time.Minute
)

// site is a member, or one of its cards.
type site struct{ member, gpu string }

type failure struct {
	user, task string
	at         time.Duration
	// gpus is the cards that it had, as one word.
	gpus string
}

// spread is where a task has failed first, and whether it has done so on other members or cards too.
type spread struct {
	first         site
	members, gpus bool
	at            time.Duration
}

// Judge counts a subtask's end for or against its cards and its member.
func (s *Health) Judge(t *pb.Task, p *pb.Placement, outcome *pb.Outcome) {
	var sites []site
	for _, gpu := range append(slices.Clone(p.GetGpus()), "") {
		sites = append(sites, site{p.GetMember(), gpu})
	}
	if outcome.GetSucceeded() {
		for _, at := range sites {
			delete(s.failures, at)
			delete(s.pauses, at)
		}
		return
	}
	// What sublet stopped at a limit of its own would have been stopped anywhere.
	if !outcome.GetExited() && !outcome.GetUnstarted() {
		return
	}
	f := failure{t.GetWork().GetUser(), fleet.TaskID(t), s.Now.Elapsed, strings.Join(p.GetGpus(), ",")}
	s.noteSpread(f, p.GetMember())
	for _, at := range sites {
		s.addFailure(at, f)
		if count, users := s.evidence(at); count > 0 && s.hasStandIn(at) {
			s.pause(at, count, users)
		}
	}
}

func (s *Health) noteSpread(f failure, member string) {
	if f.at-s.prunedAt >= failuresLast {
		s.prunedAt = f.at
		maps.DeleteFunc(s.tasks, func(_ string, seen spread) bool { return f.at-seen.at >= failuresLast })
		maps.DeleteFunc(s.failures, func(_ site, all []failure) bool { return f.at-all[len(all)-1].at >= failuresLast })
	}
	seen, known := s.tasks[f.task]
	if !known {
		seen.first = site{member, f.gpus}
	}
	seen.members, seen.gpus = seen.members || seen.first.member != member, seen.gpus || seen.first.gpu != f.gpus
	seen.at = f.at
	s.tasks[f.task] = seen
}

func (s *Health) addFailure(at site, f failure) {
	kept, own := []failure{f}, 1
	for _, old := range slices.Backward(s.failures[at]) {
		if old.user == f.user {
			own++
		}
		if f.at-old.at < failuresLast && len(kept) < keptFailures && (old.user != f.user || own <= keptPerUser) {
			kept = append(kept, old)
		}
	}
	slices.Reverse(kept)
	s.failures[at] = kept
}

// evidence counts the failures and the users that speak against a place, or is zero if they are too few.
func (s *Health) evidence(at site) (count, users int) {
	byUser, cards, most := map[string]int{}, map[string]bool{}, 0
	for _, f := range s.failures[at] {
		// Work that fails elsewhere too, and has yet to succeed anywhere, is wrong itself.
		seen, works := s.tasks[f.task], len(s.Doc.Tasks.Get(f.task).GetSubtasks().GetSucceed()) > 0
		if works || !seen.members && (at.gpu == "" || !seen.gpus) {
			byUser[f.user]++
			count, most, cards[f.gpus] = count+1, max(most, byUser[f.user]), true
		}
	}
	oneCard := at.gpu == "" && len(cards) == 1 && !cards[""]
	if count < leastFailures || count-most < leastOfOthers || oneCard {
		return 0, 0
	}
	return count, len(byUser)
}

// hasStandIn reports whether work would have anywhere else to go. If not, it had better fail than wait.
func (s *Health) hasStandIn(at site) bool {
	return slices.ContainsFunc(s.Doc.Members.All(), func(m *pb.Member) bool {
		if !sched.Open(m) || fleet.Failing(m, "") != "" {
			return false
		}
		if at.gpu == "" {
			return m.GetName() != at.member
		}
		return slices.ContainsFunc(m.GetFacts().GetGpus(), func(card *pb.Gpu) bool {
			return card.GetUuid() != at.gpu && fleet.Failing(m, card.GetUuid()) == ""
		})
	})
}

func (s *Health) pause(at site, count, users int) {
	m := s.Doc.Members.Get(at.member)
	if delete(s.failures, at); fleet.Failing(m, at.gpu) != "" {
		return
	}
	if at.gpu != "" {
		// The card accounts for what has failed on the member.
		delete(s.failures, site{member: at.member})
	}
	s.pauses[at]++
	length := fleet.Doubling(s.pauses[at], firstPause, maxPause)
	why := fmt.Sprintf("is failing: %d subtasks of %d users failed there in a row, so it gets no new work for %s",
		count, users, units.Duration(length))
	s.Doc.Members.Edit(m, func(m *pb.Member) {
		m.Failing = append(m.Failing, &pb.Failing{Gpu: at.gpu, Why: why, Until: timestamppb.New(s.Now.Wall.Add(length))})
	})
	s.Emit(&pb.Event{Kind: "member.failing", Member: at.member}, "%s %s", siteName(m, at.gpu), why)
}

func siteName(m *pb.Member, gpu string) string {
	if indexes := fleet.CardIndexes(m, []string{gpu}); len(indexes) > 0 {
		return fmt.Sprintf("GPU %d of %s", indexes[0], m.GetName())
	}
	return m.GetName()
}
