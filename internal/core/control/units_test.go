package control

import (
	"fmt"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestLinkedReplicasAreOneUnit(t *testing.T) {
	w := newWorld(t, "m1")
	w.apply("name: db, replicas: 2", "name: web, colocate_with: db", "name: cron, colocate_with: web", "name: alone",
		"name: x", "name: y", "name: tee, feeds: [x, y]")
	var orders []*pb.Order
	for _, name := range []string{"alone", "cron", "db", "web", "x", "tee", "y"} {
		orders = append(orders, &pb.Order{Keyspace: "k", Name: name})
	}
	orders = append(orders, &pb.Order{Keyspace: "k", Name: "db", Index: 1}, &pb.Order{Keyspace: "other", Name: "web"})
	w.state.nameUnits(orders)
	var got []string
	for _, order := range orders {
		got = append(got, order.GetUnit())
	}
	w.has(fmt.Sprint(got), "[k.alone/0 k.db/0 k.db/0 k.db/0 k.y/0 k.y/0 k.y/0 k.db/1 other.web/0]")
}
