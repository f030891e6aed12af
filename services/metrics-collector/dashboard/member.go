package dashboard

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/lending"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	machinesPerPage = 4
	guestsFor       = 7 * 24 * time.Hour
	staysShown      = 50
)

type field struct{ Name, Value, Unset, Example string }

var examples = map[string]string{"hours": "19:00-08:00", "idle": "15m", "users": "ann,bob", "disk": "100GiB", "gpu-reserve": "2GiB"}

// machine is a member as its own page shows it. The loan is there only if its agent took the viewer for its owner.
type machine struct {
	*visit
	Card    card
	Use     useChart
	Owned   bool
	Loan    *pb.Loan
	Problem string
	Terms   []field
	Stays   []*pb.Stay
}

func (v *visit) owns(m *pb.MemberView) bool { return m.GetFacts().GetOwner() == v.Caller.GetName() }

func (v *visit) machineOf(ctx context.Context, m *pb.MemberView, guests []guest) machine {
	mc := machine{visit: v, Card: cardOf(m, guests, fleet.MaxPerMember), Use: v.useOf(ctx, m.GetName()), Owned: v.owns(m)}
	if !mc.Owned {
		return mc
	}
	reply, err := glance(ctx, v.own, "loan "+m.GetName(), func(ctx context.Context) (*pb.OwnerReply, error) {
		return v.own.Order(ctx, m.GetName(), &pb.OwnerRequest{Order: &pb.OwnerRequest_GuestsSince{GuestsSince: timestamppb.New(time.Now().Add(-guestsFor))}}, nil)
	})
	if mc.Loan = reply.GetLoan(); mc.Loan == nil {
		mc.Problem = excuse(err, "its agent")
		return mc
	}
	for _, term := range lending.Terms {
		mc.Terms = append(mc.Terms, field{term.Name, term.Text(mc.Loan.GetTerms()), term.Unset, examples[term.Name]})
	}
	stays := mc.Loan.GetGuests()
	mc.Stays = slices.Clone(stays[max(len(stays)-staysShown, 0):])
	slices.Reverse(mc.Stays)
	return mc
}

type machinesPage struct {
	*visit
	Machines []machine
	Pager    pager
}

func (v *visit) machines(ctx context.Context, keep func(*pb.MemberView) bool) (machinesPage, error) {
	p := machinesPage{visit: v}
	members, err := v.members(ctx)
	if err != nil {
		return p, err
	}
	work, err := v.own.presentWork(ctx)
	if err != nil {
		return p, err
	}
	guests := guestsByMember(work)
	members, p.Pager = paged(v, slices.DeleteFunc(slices.Clone(members), func(m *pb.MemberView) bool { return !keep(m) }), machinesPerPage)
	if members, err = v.inFull(ctx, members); err != nil {
		return p, err
	}
	for _, m := range members {
		p.Machines = append(p.Machines, v.machineOf(ctx, m, guests[m.GetName()]))
	}
	return p, nil
}

func drawMine(ctx context.Context, v *visit) (page, error) {
	p, err := v.machines(ctx, v.owns)
	return page{"My machines", "mine", p}, err
}

func drawMember(ctx context.Context, v *visit) (page, error) {
	name := v.request.PathValue("member")
	p, err := v.machines(ctx, func(m *pb.MemberView) bool { return m.GetName() == name })
	if err != nil {
		return page{}, err
	}
	if len(p.Machines) == 0 {
		return page{}, fleet.Refuse(fleet.NotFound, "the fleet has no member %.80q; `sublet members` lists them", name)
	}
	return page{name, "member", p.Machines[0]}, nil
}
