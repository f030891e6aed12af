package audit

import (
	"slices"
	"time"

	"github.com/sublet/sublet/e2e/chaos/journal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// checkStart looks for the run whose journal this one must have found, through any moves that no start came between.
func (a *auditor) checkStart(r *run) {
	for directory, before := r.Directory, r.At; ; {
		var previous *run
		for _, other := range a.byDirectory[directory] {
			if other.Attempt < r.Attempt {
				previous = other
			}
		}
		move := a.into[directory]
		switch {
		case previous != nil:
			if r.Head != previous.last && r.Head != previous.unsure {
				a.violation("%s found %v, but %s had saved %v", r, r.Head, previous, previous.last)
			}
		case move == nil:
			a.checkOrigin(r, directory, before)
		default:
			directory, before = move.GetLegs()[0].GetSource().GetName(), move.GetStartedAt().AsTime()
			continue
		}
		return
	}
}

// checkOrigin is for the first start from a directory that no move has made.
// Each but the work's first needs a lost member.
func (a *auditor) checkOrigin(r *run, directory string, before time.Time) {
	if !slices.Contains(a.origins[r.Name], directory) {
		a.origins[r.Name] = append(a.origins[r.Name], directory)
	}
	losses := slices.DeleteFunc(slices.Clone(a.losses[r.Name]), func(l loss) bool { return l.at.After(before) })
	if r.Head != journal.Empty && a.author[r.Head] == nil {
		a.violation("%s found %v, which nobody wrote", r, r.Head)
	}
	if len(a.origins[r.Name]) > len(losses)+1 {
		a.violation("%s was given a new directory, though no member of it was lost", r)
	}
	if len(losses) == 0 {
		return
	}
	snapshot, since := losses[len(losses)-1].snapshot, time.Time{}
	for _, l := range losses {
		if l.at.Before(snapshot) {
			since = l.at
		}
	}
	for _, other := range a.runs {
		if other.Name != r.Name || other.At.Before(since) ||
			a.into[other.Directory].GetState() == pb.MoveState_MOVE_STATE_REVERTED {
			continue
		}
		if i := slices.IndexFunc(other.saved,
			func(n journal.Note) bool { return n.At.Before(snapshot) && n.Count > r.Count }); i >= 0 {
			a.violation("%s was to resume from the snapshot of %s, and found %v, though %s had saved %v by then",
				r, snapshot.Format(time.TimeOnly), r.Head, other, other.saved[i].Head)
		}
	}
}

// checkAlone holds that exclusive work saves nothing once a later attempt has begun.
func (a *auditor) checkAlone(r *run) {
	if !a.Exclusive[r.Name] {
		return
	}
	for _, earlier := range a.runs {
		if earlier.Name != r.Name || earlier.Attempt >= r.Attempt {
			continue
		}
		if i := slices.IndexFunc(earlier.saved,
			func(n journal.Note) bool { return n.At.After(r.At) && !a.justWoke(n) }); i >= 0 {
			a.violation("%s is exclusive, but saved at %s, after %s had begun",
				earlier, earlier.saved[i].At.Format(time.TimeOnly), r)
		}
	}
}

func (a *auditor) justWoke(n journal.Note) bool {
	return slices.ContainsFunc(a.Outages, func(o Outage) bool {
		return o.Asleep && o.Member == n.Member && n.At.After(o.From) && n.At.Before(o.To.Add(a.Wake))
	})
}
