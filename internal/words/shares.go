package words

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Share is a row of the fair-share tree: a user, or an account with all beneath it.
type Share struct {
	Name    string
	Account bool
	Depth   int
	Shares  uint32
	Used    *pb.ResourceHours
	// Weighted is the hours weighed into one figure. Only a user has a Value.
	Weighted, Value float64
}

// Shares puts each account's users, and then its accounts, beneath it.
func Shares(report *pb.UsageReport) (rows []Share) {
	users, accounts := map[string][]*pb.UserUsage{}, map[string][]*pb.AccountUsage{}
	for _, u := range report.GetUsers() {
		users[u.GetAccount()] = append(users[u.GetAccount()], u)
	}
	for _, a := range report.GetAccounts() {
		accounts[a.GetParent()] = append(accounts[a.GetParent()], a)
	}
	var add func(account string, depth int)
	add = func(account string, depth int) {
		for _, u := range users[account] {
			rows = append(rows, Share{u.GetName(), false, depth, u.GetShares(), u.GetUsed(), u.GetUsage(), u.GetValue()})
		}
		for _, a := range accounts[account] {
			rows = append(rows, Share{a.GetName(), true, depth, a.GetShares(), a.GetUsed(), a.GetUsage(), 0})
			add(a.GetName(), depth+1)
		}
	}
	add("", 0)
	return rows
}
