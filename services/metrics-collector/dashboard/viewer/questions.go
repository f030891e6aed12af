package viewer

import (
	"context"
	"fmt"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// BriefMembers lists them all, without their loads.
func (v *Viewer) BriefMembers(ctx context.Context) ([]*pb.MemberView, error) {
	return Ask(ctx, v, "members", func(ctx context.Context) ([]*pb.MemberView, error) {
		return v.Members(ctx, client.MemberOptions{Brief: true})
	})
}

// InFull asks again for the few that a page shows.
func (v *Viewer) InFull(ctx context.Context, members []*pb.MemberView) ([]*pb.MemberView, error) {
	if len(members) == 0 {
		return nil, nil
	}
	var names []string
	for _, m := range members {
		names = append(names, m.GetName())
	}
	return Ask(ctx, v, fmt.Sprint("members ", names), func(ctx context.Context) ([]*pb.MemberView, error) {
		return v.Members(ctx, client.MemberOptions{Names: names})
	})
}

// PresentWork lists what has not ended, in all their keyspaces.
func (v *Viewer) PresentWork(ctx context.Context) ([]*pb.WorkView, error) {
	return Ask(ctx, v, "work", func(ctx context.Context) ([]*pb.WorkView, error) {
		return v.Work(ctx, client.WorkOptions{All: true, Unended: true})
	})
}

// Show is the client's, cached.
func (v *Viewer) Show(ctx context.Context, keyspace, name string) (*pb.WorkDetail, error) {
	return Ask(ctx, v, "show "+keyspace+" "+name, func(ctx context.Context) (*pb.WorkDetail, error) {
		return v.In(keyspace).Show(ctx, name)
	})
}

// Why is the client's, cached.
func (v *Viewer) Why(ctx context.Context, keyspace, name string) (*pb.Explanation, error) {
	return Ask(ctx, v, "why "+keyspace+" "+name,
		func(ctx context.Context) (*pb.Explanation, error) { return v.In(keyspace).Why(ctx, name) })
}

// IsUp is false for a member that has left, too.
func IsUp(m *pb.MemberView) bool {
	return m.GetState() == pb.MemberState_MEMBER_STATE_UP && !m.GetRemoved()
}

// Guest is a placement with the names of its work.
type Guest struct {
	*pb.PlacementView
	Keyspace, Name, Label string
}

// GuestsByMember names the guests that the viewer may see.
func GuestsByMember(work []*pb.WorkView) map[string][]Guest {
	guests := map[string][]Guest{}
	for _, w := range work {
		for _, p := range w.GetPlacements() {
			if p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED || p.GetMove() != "" {
				guests[p.GetMember()] = append(guests[p.GetMember()],
					Guest{p, w.GetKeyspace(), w.GetName(), Label(w.GetName(), p.GetIndex())})
			}
		}
	}
	return guests
}

// Label leaves index 0 out.
func Label(name string, index uint32) string {
	if index == 0 {
		return name
	}
	return fmt.Sprintf("%s/%d", name, index)
}
