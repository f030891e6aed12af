package assign

import (
	"fmt"
	"testing"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestLinkedReplicasAreOneUnit(t *testing.T) {
	doc := fleet.New(&pb.Head{})
	for _, program := range []*pb.Program{
		{Name: "db"}, {Name: "web", ColocateWith: "db"}, {Name: "cron", ColocateWith: "web"}, {Name: "alone"},
		{Name: "x"}, {Name: "y"}, {Name: "tee", Feeds: []string{"x", "y"}},
	} {
		program.Keyspace = "k"
		doc.Programs.Put(program)
	}
	var orders []*pb.Order
	for _, name := range []string{"alone", "cron", "db", "web", "x", "tee", "y"} {
		orders = append(orders, &pb.Order{Keyspace: "k", Name: name})
	}
	orders = append(orders, &pb.Order{Keyspace: "k", Name: "db", Index: 1}, &pb.Order{Keyspace: "other", Name: "web"})
	NewAssigner(commit.New(doc, commit.Clock{}), nil).nameUnits(orders)
	var got []string
	for _, order := range orders {
		got = append(got, order.GetUnit())
	}
	if want := "[k.alone/0 k.db/0 k.db/0 k.db/0 k.y/0 k.y/0 k.y/0 k.db/1 other.web/0]"; fmt.Sprint(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
