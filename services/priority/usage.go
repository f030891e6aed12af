package priority

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// rowsPerPage of the longest names stay under half a message.
const rowsPerPage = 1000

// usage answers from the last round, and so also while the leader is away.
func (s *service) usage(ctx context.Context, caller string, req *pb.ListRequest) (*pb.UsagePage, error) {
	allowed := func(now *ranking) bool { return now != nil && (caller == fleet.Admin || now.hasUser(caller)) }
	var err error
	// The caller may have enrolled, or the leader started, since that round.
	if !allowed(s.ranking.Load()) {
		err = s.roundNow(ctx)
	}
	switch now := s.ranking.Load(); {
	case allowed(now):
		page := now.page(req.GetAfter(), time.Now())
		if at := s.countedAt.Load(); at != nil && time.Since(*at) >= fairshare.StaleAfter {
			page.Report.StaleFor = durationpb.New(time.Since(*at).Truncate(time.Second))
		}
		return page, nil
	case bus.Transient(err):
		return nil, fleet.Refuse(fleet.TryLater, "the priority service is waiting for a leader or the bus (%v); "+
			"if no leader is running, start one with `sublet serve leader`", err)
	case err != nil:
		return nil, err
	}
	return nil, fleet.Refuse(fleet.Forbidden,
		"%.80s is not a user of this fleet; ask an admin for a token from `sublet invite user`", caller)
}

func (s *service) roundNow(ctx context.Context) error {
	done := make(chan error, 1)
	select {
	case s.refresh <- done:
		return <-done
	case <-ctx.Done():
		return ctx.Err()
	}
}

// row is one line of the report. Pages go by its key, which stays put when others come and go.
type row struct {
	key string
	add func()
}

func (s *ranking) page(after string, now time.Time) *pb.UsagePage {
	page := &pb.UsagePage{Report: &pb.UsageReport{HalfLife: s.accounting.GetHalfLife()}}
	rows := slices.DeleteFunc(s.rows(page.GetReport(), s.decay.Left(now)/time.Hour.Seconds()),
		func(r row) bool { return r.key <= after })
	slices.SortFunc(rows, func(a, b row) int { return cmp.Compare(a.key, b.key) })
	if len(rows) > rowsPerPage {
		rows, page.Next = rows[:rowsPerPage], rows[rowsPerPage-1].key
	}
	for _, r := range rows {
		r.add()
	}
	return page
}

// rows can each add themselves to a report. toHours turns the ledger's seconds into the hours that are left of them.
func (s *ranking) rows(report *pb.UsageReport, toHours float64) (rows []row) {
	hours := func(r fairshare.Resources) *pb.ResourceHours {
		r = r.Times(toHours)
		return &pb.ResourceHours{GpuHours: r.GPUSeconds, CoreHours: r.CoreSeconds, MemoryGibHours: r.MemoryGiBSeconds}
	}
	beneath := s.usedBeneath()
	for _, a := range s.tree.Accounts {
		rows = append(rows, row{"account/" + a.Name, func() {
			report.Accounts = append(report.Accounts, &pb.AccountUsage{
				Name: a.Name, Parent: a.Parent, Shares: a.Shares, Used: hours(beneath[a.Name]),
				Usage: beneath[a.Name].Weighted(s.weights) * toHours,
			})
		}})
	}
	for _, leaf := range s.tree.Leaves {
		rows = append(rows, row{"user/" + leaf.Account + "/" + leaf.User, func() {
			report.Users = append(report.Users, &pb.UserUsage{
				Name: leaf.User, Account: leaf.Account, Shares: leaf.Shares, Used: hours(s.used[leaf.Association]),
				Usage: leaf.Usage * toHours, Value: s.values[leaf.Association],
			})
		}})
	}
	for name, balance := range s.balances {
		rows = append(rows, row{"person/" + name, func() {
			report.People = append(report.People,
				&pb.PersonBalance{Name: name, Lent: hours(balance.Lent), Borrowed: hours(balance.Borrowed)})
		}})
	}
	return rows
}

func (s *ranking) usedBeneath() map[string]fairshare.Resources {
	parents, beneath := map[string]string{}, map[string]fairshare.Resources{}
	for _, a := range s.tree.Accounts {
		parents[a.Name] = a.Parent
	}
	for _, leaf := range s.tree.Leaves {
		for account := leaf.Account; account != ""; account = parents[account] {
			beneath[account] = beneath[account].Plus(s.used[leaf.Association])
		}
	}
	return beneath
}
