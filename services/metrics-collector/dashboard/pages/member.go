package pages

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/lending"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const (
	machinesPerPage = 4
	guestsFor       = 7 * 24 * time.Hour
	staysShown      = 50
)

type field struct{ Name, Value, Unset, Example string }

var examples = map[string]string{
	"hours": "19:00-08:00", "idle": "15m", "users": "ann,bob", "disk": "100GiB", "gpu-reserve": "2GiB",
	"gpu-idle": "4h", "hold": "false",
}

// machine is a member as its own page shows it. The loan is there only if its agent took the viewer for its owner.
type machine struct {
	*Visit
	Card    card
	Use     useChart
	Owned   bool
	Loan    *pb.Loan
	Problem string
	Terms   []field
	Stays   []*pb.Stay
}

func (v *Visit) owns(m *pb.MemberView) bool { return m.GetFacts().GetOwner() == v.Caller.GetName() }

func (v *Visit) machineOf(ctx context.Context, m *pb.MemberView, guests []viewer.Guest) machine {
	mc := machine{Visit: v, Card: cardOf(m, guests, fleet.MaxPerMember), Use: v.useOf(ctx, m.GetName()), Owned: v.owns(m)}
	if !mc.Owned {
		return mc
	}
	reply, err := viewer.AskBriefly(ctx, v.Own, "loan "+m.GetName(), func(ctx context.Context) (*pb.OwnerReply, error) {
		return v.Own.Order(ctx, m.GetName(),
			&pb.OwnerRequest{Order: &pb.OwnerRequest_GuestsSince{GuestsSince: timestamppb.New(time.Now().Add(-guestsFor))}}, nil)
	})
	if mc.Loan = reply.GetLoan(); mc.Loan == nil {
		mc.Problem = viewer.Pending(err, "its agent")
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
	*Visit
	Machines []machine
	Pager    pager
}

func (v *Visit) machines(ctx context.Context, keep func(*pb.MemberView) bool) (machinesPage, error) {
	p := machinesPage{Visit: v}
	members, err := v.Shared.BriefMembers(ctx)
	if err != nil {
		return p, err
	}
	work, err := v.Own.PresentWork(ctx)
	if err != nil {
		return p, err
	}
	guests := viewer.GuestsByMember(work)
	members, p.Pager = paged(v, slices.DeleteFunc(slices.Clone(members), func(m *pb.MemberView) bool { return !keep(m) }),
		machinesPerPage)
	if members, err = v.Shared.InFull(ctx, members); err != nil {
		return p, err
	}
	for _, m := range members {
		p.Machines = append(p.Machines, v.machineOf(ctx, m, guests[m.GetName()]))
	}
	return p, nil
}

func drawMine(ctx context.Context, v *Visit) (Page, error) {
	p, err := v.machines(ctx, v.owns)
	return Page{"My machines", "mine", p}, err
}

func drawMember(ctx context.Context, v *Visit) (Page, error) {
	name := v.Request.PathValue("member")
	p, err := v.machines(ctx, func(m *pb.MemberView) bool { return m.GetName() == name })
	if err != nil {
		return Page{}, err
	}
	if len(p.Machines) == 0 {
		return Page{}, fleet.Refuse(fleet.NotFound, "the fleet has no member %.80q; `sublet members` lists them", name)
	}
	return Page{name, "member", p.Machines[0]}, nil
}
