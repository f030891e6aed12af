package definition

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// MaxRanks lets a group form within one commit.
const MaxRanks = 64

// maxHints bounds what is looked through for each subtask that starts.
const maxHints = 256

func copyPlacing(to, from *pb.Program) {
	to.Labels, to.Constraint, to.Account =
		slices.Clone(from.GetLabels()), strings.TrimSpace(from.GetConstraint()), from.GetAccount()
	to.Strategy, to.RankHint = strings.ToLower(from.GetStrategy()), strings.ToLower(from.GetRankHint())
	to.Lockstep, to.Reforms = from.GetLockstep(), from.GetReforms()
	to.Revision = proto.CloneOf(from.GetRevision())
}

// completeRanks makes a task's group an array, with a subtask for each rank.
func completeRanks(work, given *pb.Program, task *pb.Task, recipe *pb.Recipe) error {
	if !work.GetLockstep() {
		return nil
	}
	switch ranks := given.GetReplicas(); {
	case ranks == 0 || ranks > MaxRanks:
		return wrong("members", "%d is not from 1 to %d", ranks, MaxRanks)
	case len(recipe.GetSteps()) > 1 || fleet.Fans(recipe.GetSteps()[0]) || len(recipe.GetOnRevert()) > 0:
		return wrong("members", "a group runs one command on each of its members; "+
			"leave out steps, array, each, grid, plan and on_revert")
	case !recipe.GetIdempotent():
		return wrong("members", "a group's ranks stop and start again together, so it must be idempotent")
	case recipe.GetOnError() > pb.OnError_ON_ERROR_REVERT:
		return wrong("on_error", "a group stops whole when a rank fails; leave on_error out")
	case task.GetMaxMembers() > 0 || task.GetPerMember() > 0:
		return wrong("members", "a group has one rank on each member; leave out max_members and per_member")
	case len(recipe.GetSteps()[0].GetHints()) > 0:
		return wrong("hints", "a group chooses a member for each rank; use prefer")
	}
	work.Replicas, recipe.OnError, recipe.Steps[0].Array =
		new(given.GetReplicas()), pb.OnError_ON_ERROR_REVERT, fmt.Sprint("0-", given.GetReplicas()-1)
	return nil
}

func checkHints(hints []*pb.Hint) error {
	if len(hints) > maxHints {
		return fmt.Errorf("names more than %d members", maxHints)
	}
	var hinted fleet.Ranges
	for _, hint := range hints {
		indexes := fleet.Ranges(hint.GetIndexes())
		if err := fleet.CheckName(hint.GetMember()); err != nil {
			return err
		}
		if len(indexes)%2 != 0 || !slices.IsSorted(indexes) {
			return fmt.Errorf("the indexes for %s are not pairs in rising order", hint.GetMember())
		}
		if twice := hinted.Within(indexes); len(twice) > 0 {
			return fmt.Errorf("names two members for %s; give each index one", twice)
		}
		hinted = hinted.With(indexes)
	}
	return nil
}

// checkPlacing is given no recipe for a program.
func checkPlacing(p *pb.Program, spec *pb.Spec, recipe *pb.Recipe) error {
	if err := CheckRevision(p.GetRevision()); err != nil {
		return err
	}
	if _, err := ParseConstraint(p.GetConstraint()); err != nil {
		return &FieldError{"constraint", err}
	}
	switch needs := spec.GetNeeds(); {
	case recipe == nil && (needs.GetRevocable() || p.GetStrategy() != "" || p.GetRankHint() != ""):
		return wrong("kind", "revocable, strategy and rank_hint are for tasks; a program is placed by its score")
	case p.GetStrategy() != "" && !slices.Contains(fleet.Strategies, p.GetStrategy()):
		return wrong("strategy", "there is no %.80q; %s",
			p.GetStrategy(), suggest.Hint(p.GetStrategy(), "strategies", fleet.Strategies))
	case p.GetRankHint() != "" && !slices.Contains(fleet.RankHints, p.GetRankHint()):
		return wrong("rank_hint", "there is no %.80q; %s",
			p.GetRankHint(), suggest.Hint(p.GetRankHint(), "hints", fleet.RankHints))
	case needs.GetRevocable() && (needs.GetGpus() > 0 || !fleet.MobilityOf(spec).Resumable || p.GetLockstep()):
		return wrong("revocable", "is for work that may be stopped at any time, and has neither a GPU nor a group")
	case p.GetReforms() && !p.GetLockstep():
		return wrong("reform", "is for a group; add lockstep: true to a program, or members to a task")
	case recipe != nil && p.GetColocateWith() != "" && fleet.MobilityOf(spec).Live:
		return wrong("migrate", "a colocated task's connections to its program cannot be carried; use state")
	case !p.GetLockstep():
	case fleet.MobilityOf(spec).Live:
		return wrong("migrate", "a group's ranks are connected to each other, and connections cannot be carried; use state")
	case p.GetEverywhere() || p.GetPin() != "" || p.GetColocateWith() != "" || len(p.GetFeeds()) > 0:
		return wrong("lockstep", "a group chooses a member for each rank; "+
			"leave out everywhere, pin, colocate_with and feeds, and use require")
	case p.GetReplicas() > MaxRanks:
		return wrong("replicas", "a group has at most %d ranks", MaxRanks)
	}
	return nil
}
