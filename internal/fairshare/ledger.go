package fairshare

import (
	"math"
	"time"
)

// Charge is what a user's work has booked on one lender's members. Negative amounts are refunds.
type Charge struct {
	Association
	// Lender is empty for members that name no owner.
	Lender string
	Resources
}

// Ledger holds usage that decays continuously. Every total is as of At. The zero value is empty, and does not decay.
type Ledger struct {
	// HalfLife applies from At onwards. With zero, nothing decays.
	HalfLife time.Duration
	At       time.Time
	// ByAccount has each user's usage in each account, and ByLender what each has used of members that are not their own.
	ByAccount, ByLender Book
}

// Advance lets the totals decay until a time. One before At changes nothing, since two leaders' clocks may differ.
func (l *Ledger) Advance(to time.Time) {
	if !to.After(l.At) {
		return
	}
	left := l.Left(to)
	l.ByAccount.scale(left)
	l.ByLender.scale(left)
	l.At = to
}

// Left is the fraction of each total that will be left at a time.
func (l *Ledger) Left(at time.Time) float64 {
	if l.HalfLife <= 0 || !at.After(l.At) {
		return 1
	}
	return math.Exp2(-float64(at.Sub(l.At)) / float64(l.HalfLife))
}

// Charge advances to a time, and then books charges.
func (l *Ledger) Charge(at time.Time, charges ...Charge) {
	l.Advance(at)
	for _, c := range charges {
		l.ByAccount.Add(c.User, c.Account, c.Resources)
		if c.Lender != c.User {
			l.ByLender.Add(c.User, c.Lender, c.Resources)
		}
	}
}

// Used returns an association's usage.
func (l *Ledger) Used(a Association) Resources { return l.ByAccount.Total(a.User, a.Account) }

// Balance is what others have used of a person's members, and the person of others'.
type Balance struct{ Lent, Borrowed Resources }

// Balances has everyone who has lent or borrowed. Members that name no owner are borrowed, and lent by nobody.
func (l *Ledger) Balances() map[string]Balance {
	balances := map[string]Balance{}
	for _, e := range l.ByLender.entries {
		borrower := balances[e.User]
		balances[e.User] = Balance{borrower.Lent, borrower.Borrowed.Plus(e.Resources)}
		if lender := balances[e.Under]; e.Under != "" {
			balances[e.Under] = Balance{lender.Lent.Plus(e.Resources), lender.Borrowed}
		}
	}
	return balances
}

// StaleAfter is how long shares may go without being brought up to date before users are told.
const StaleAfter = 10 * time.Second
