// Package reason has the typed reasons that decisions give, and puts them into words. No decision reads the words.
package reason

import (
	"fmt"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Rule is one way in which a member can be wrong for some work. Its texts name the member as {member}, and the values
// that a refusal gives as {1}, {2} and so on.
type Rule struct {
	summary, detail, remedy string
	distance                float64
	// short is set if all that lacks is room.
	short bool
}

func forNow(summary, detail, remedy string) *Rule { return &Rule{summary, detail, remedy, 1, false} }
func never(summary, detail, remedy string) *Rule  { return &Rule{summary, detail, remedy, 2, false} }
func short(summary, detail, remedy string) *Rule  { return &Rule{summary, detail, remedy, 1, true} }

// Refusal is why a member cannot take a unit.
type Refusal struct {
	Rule *Rule
	// Distance is the part of some resource that is lacking, or 1 for anything else that may pass, or 2 for what will
	// not.
	Distance float64
	member   string
	values   []any
}

// On refuses a member by this rule.
func (r *Rule) On(m *pb.Member, values ...any) *Refusal {
	return &Refusal{r, r.distance, m.GetName(), values}
}

// Having says how much of what is wanted the member has.
func (r *Refusal) Having(has, wanted float64) *Refusal {
	r.Distance = 1 - has/wanted
	return r
}

// Short reports whether all that a member lacks is room, which comes when other work ends.
func (r *Refusal) Short() bool { return r.Rule.short }

// Summary is a few words by which refusals are counted, such as "short of memory".
func (r *Refusal) Summary() string { return r.fill(r.Rule.summary) }

// String reads after the member's name.
func (r *Refusal) String() string { return r.fill(r.Rule.detail) }

// Remedy is what would lift it.
func (r *Refusal) Remedy() string { return r.fill(r.Rule.remedy) }

func (r *Refusal) fill(text string) string {
	pairs := []string{"{member}", r.member}
	for i, value := range r.values {
		pairs = append(pairs, fmt.Sprintf("{%d}", i+1), fmt.Sprint(value))
	}
	return strings.NewReplacer(pairs...).Replace(text)
}
