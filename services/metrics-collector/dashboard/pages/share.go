package pages

import (
	"context"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const maxIndent = 5

// shareRow is a user, or an account with all beneath it.
type shareRow struct {
	Name    string
	Account bool
	Depth   int
	Shares  uint32
	Used    *pb.ResourceHours
	// Weighted is the hours weighed into one figure, and Usage is that as a fraction of everyone's.
	Weighted, Usage, Value float64
}

type balance struct {
	*pb.PersonBalance
	// These are fractions of the most that anyone has lent or borrowed.
	LentShare, BorrowedShare float64
}

type sharePage struct {
	*Visit
	Report   *pb.UsageReport
	Problem  string
	Rows     []shareRow
	Pager    pager
	Balances []balance
	// Unit is what the balances' bars compare: GPUs, if any have been lent.
	Unit string
}

func shareRows(report *pb.UsageReport) (rows []shareRow) {
	users, accounts, total := map[string][]*pb.UserUsage{}, map[string][]*pb.AccountUsage{}, 0.0
	for _, u := range report.GetUsers() {
		users[u.GetAccount()], total = append(users[u.GetAccount()], u), total+u.GetUsage()
	}
	for _, a := range report.GetAccounts() {
		accounts[a.GetParent()] = append(accounts[a.GetParent()], a)
	}
	var add func(account string, depth int)
	add = func(account string, depth int) {
		for _, u := range users[account] {
			rows = append(rows, shareRow{u.GetName(), false, depth, u.GetShares(), u.GetUsed(),
				u.GetUsage(), share(u.GetUsage(), total), u.GetValue()})
		}
		for _, a := range accounts[account] {
			rows = append(rows, shareRow{a.GetName(), true, depth, a.GetShares(), a.GetUsed(),
				a.GetUsage(), share(a.GetUsage(), total), 0})
			add(a.GetName(), min(depth+1, maxIndent))
		}
	}
	add("", 0)
	return rows
}

func (p *sharePage) addBalances() {
	people, amount, most := p.Report.GetPeople(), (*pb.ResourceHours).GetCoreHours, 0.0
	if p.Unit = "core-hours"; slices.ContainsFunc(people, func(b *pb.PersonBalance) bool { return b.GetLent().GetGpuHours() > 0 }) {
		p.Unit, amount = "GPU-hours", (*pb.ResourceHours).GetGpuHours
	}
	for _, b := range people {
		most = max(most, amount(b.GetLent()), amount(b.GetBorrowed()))
	}
	search := p.Query("q")
	for _, b := range people {
		if matches(search, b.GetName()) && len(p.Balances) < rowsPerPage {
			p.Balances = append(p.Balances, balance{b, share(amount(b.GetLent()), most), share(amount(b.GetBorrowed()), most)})
		}
	}
}

func drawShare(ctx context.Context, v *Visit) (Page, error) {
	report, err := viewer.AskBriefly(ctx, v.Own, "usage", v.Own.Usage)
	p := &sharePage{Visit: v, Report: report}
	if report == nil {
		p.Problem = viewer.Pending(err, "the priority service")
	}
	search := v.Query("q")
	p.Rows, p.Pager = paged(v, slices.DeleteFunc(shareRows(report), func(r shareRow) bool { return !matches(search, r.Name) }), rowsPerPage)
	p.addBalances()
	return Page{"Fair share", "share", p}, nil
}
