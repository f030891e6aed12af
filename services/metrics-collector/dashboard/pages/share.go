package pages

import (
	"context"
	"slices"

	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const maxIndent = 5

type shareRow struct {
	words.Share
	// Usage is its fraction of everyone's.
	Usage float64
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
	var total float64
	for _, u := range report.GetUsers() {
		total += u.GetUsage()
	}
	for _, row := range words.Shares(report) {
		row.Depth = min(row.Depth, maxIndent)
		rows = append(rows, shareRow{row, share(row.Weighted, total)})
	}
	return rows
}

func (p *sharePage) addBalances() {
	people, amount, most := p.Report.GetPeople(), (*pb.ResourceHours).GetCoreHours, 0.0
	if p.Unit = "core-hours"; slices.ContainsFunc(people,
		func(b *pb.PersonBalance) bool { return b.GetLent().GetGpuHours() > 0 }) {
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
	p.Rows, p.Pager = paged(v, slices.DeleteFunc(shareRows(report), func(r shareRow) bool {
		return !matches(search, r.Name)
	}), rowsPerPage)
	p.addBalances()
	return Page{"Fair share", "share", p}, nil
}
