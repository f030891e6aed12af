//go:build linux

package enforce

import (
	"fmt"
	"sync"

	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// usersThreads is how many processes and threads one user's work may have here: a quarter of what there can be.
var usersThreads = sync.OnceValue(func() uint64 { return proc.MostThreads() / 4 })

// ThreadsLimit is where the kernel is to refuse a guest's forks. It lies a little past the user's share, so that a fork
// bomb is seen to be over that, and is ended with a reason.
func ThreadsLimit() uint64 { return usersThreads() + usersThreads()/8 }

// overThreads says why, by its key, for the run with the most threads of each user who has too many.
// Without root the kernel counts each run apart, and it does not count the owner's own work at all.
func (sh *Shortages) overThreads(runs []*pb.Run) map[string]string {
	if proc.AllThreads() <= usersThreads() {
		return nil
	}
	found, _ := sh.finder.Find() // Then nobody is known to be over.
	totals, most, worst := map[string]uint64{}, map[string]uint64{}, map[string]string{}
	for _, run := range runs {
		if run.GetKilled() {
			continue
		}
		user, count := run.GetLaunch().GetAllowance().GetUser(), proc.Threads(found[proc.Tag(run.GetTag())])
		if totals[user] += count; count > most[user] {
			most[user], worst[user] = count, reconcile.KeyOf(run)
		}
	}
	over := map[string]string{}
	for user, total := range totals {
		if total > usersThreads() {
			over[worst[user]] = fmt.Sprintf("was killed, as it had %d processes and threads, "+
				"and all of %s's work on %s may have %d",
				most[user], user, sh.Member, usersThreads())
		}
	}
	return over
}
