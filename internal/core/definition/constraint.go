package definition

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxConstraintBytes = 1000

// Constraint is a tree. A leaf counts a label, on a member or among the work already there,
// and compares that with a number.
type Constraint struct {
	// Any says that one of Parts is enough. A leaf has none.
	Parts []*Constraint
	Any   bool

	Term   string
	OfWork bool
	// Order is what cmp.Compare of the count and Number must give.
	Order, Number int
}

// Holds judges a member. count says how much work there has a label; with nil, such leaves are taken to hold.
func (c *Constraint) Holds(m *pb.Member, count func(term string) int) bool {
	switch {
	case c == nil:
		return true
	case len(c.Parts) > 0:
		return slices.ContainsFunc(c.Parts, func(part *Constraint) bool { return part.Holds(m, count) == c.Any }) == c.Any
	case c.OfWork:
		return count == nil || cmp.Compare(count(c.Term), c.Number) == c.Order
	case fleet.Matches(c.Term, m):
		return cmp.Compare(1, c.Number) == c.Order
	}
	return cmp.Compare(0, c.Number) == c.Order
}

// Names reports whether some leaf asks for members with a label.
func (c *Constraint) Names(term string) bool {
	return c != nil && (c.Term == term && !c.OfWork && cmp.Compare(0, c.Number) != c.Order ||
		slices.ContainsFunc(c.Parts, func(part *Constraint) bool { return part.Names(term) }))
}

// Labelled reports whether work has a label. Its name and user count as labels too.
func Labelled(work *pb.Program, term string) bool {
	key, value, _ := strings.Cut(term, "=")
	return slices.Contains(work.GetLabels(), term) || key == "name" && value == work.GetName() ||
		key == "user" && value == work.GetUser()
}

// Constraints are not CEL, as the queue's formula is: that has no room=lab2, and no `and`.

// ParseConstraint reads one such as `room=lab2 and (work(job=db) > 0 or member(disk=hdd) < 1)`.
// It returns nil for no text.
func ParseConstraint(text string) (*Constraint, error) {
	if len(text) > maxConstraintBytes {
		return nil, fmt.Errorf("is over %d bytes", maxConstraintBytes)
	}
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	p := constraintParser(strings.Fields(strings.NewReplacer("(", " ( ", ")", " ) ", "<", " < ", ">", " > ",
		"=", " = ").Replace(text)))
	c, err := p.joined(true)
	if err == nil && len(p) > 0 {
		err = p.unexpected(`"and" or "or"`)
	}
	if err != nil {
		return nil, fmt.Errorf("%w; write one such as 'room=lab2 and work(job=db) < 1'", err)
	}
	return c, nil
}

// constraintParser is the words that are left.
type constraintParser []string

func (p *constraintParser) take(words ...string) bool {
	if len(*p) < len(words) || !slices.EqualFunc((*p)[:len(words)], words, strings.EqualFold) {
		return false
	}
	*p = (*p)[len(words):]
	return true
}

func (p *constraintParser) unexpected(wanted string) error {
	if len(*p) == 0 {
		return errors.New("it ends where " + wanted + " should follow")
	}
	return fmt.Errorf("it has %.40q where %s should be", (*p)[0], wanted)
}

// joined reads parts with "or" between them, or with "and", which binds tighter.
func (p *constraintParser) joined(either bool) (*Constraint, error) {
	c, word, part := &Constraint{Any: either}, "and", p.leaf
	if either {
		word, part = "or", func() (*Constraint, error) { return p.joined(false) }
	}
	for more := true; more; more = p.take(word) {
		next, err := part()
		if err != nil {
			return nil, err
		}
		c.Parts = append(c.Parts, next)
	}
	return c, nil
}

func (p *constraintParser) leaf() (c *Constraint, err error) {
	if p.take("(") {
		if c, err = p.joined(true); err == nil && !p.take(")") {
			err = p.unexpected(`")"`)
		}
		return c, err
	}
	c = &Constraint{OfWork: p.take("work", "("), Order: 1}
	counted := c.OfWork || p.take("member", "(")
	if len(*p) < 3 || (*p)[1] != "=" || strings.ContainsAny((*p)[2], "()<>") {
		return nil, p.unexpected("KEY=VALUE")
	}
	c.Term, *p = strings.Join((*p)[:3], ""), (*p)[3:]
	if _, _, err := fleet.ParseTerm(c.Term); err != nil {
		return nil, fmt.Errorf("%.80q is not KEY=VALUE", c.Term)
	}
	if !counted {
		return c, nil
	}
	c.Order = slices.IndexFunc([]string{"<", "=", ">"}, func(sign string) bool { return p.take(")", sign) }) - 1
	if c.Order < -1 {
		return nil, p.unexpected(`")" and one of <, = and >`)
	}
	if len(*p) > 0 {
		if c.Number, err = strconv.Atoi((*p)[0]); err == nil && c.Number >= 0 {
			*p = (*p)[1:]
			return c, nil
		}
	}
	return nil, p.unexpected("a whole number")
}
