package control

import (
	"strings"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestRankBesideTheBusIsCalledWhereTheOthersCanReachIt(t *testing.T) {
	for _, c := range []struct{ master, other, want string }{
		{"127.0.0.1", "192.168.7.20", "192.168.7.3"},
		{"::1", "2001:db8::20", "2001:db8::3"},
		{"127.0.0.1", "127.0.0.1", "127.0.0.1"},
		{"172.17.0.1", "192.168.7.20", "172.17.0.1"},
	} {
		w := newWorld(t, "m1", "m2")
		w.members["m1"].describe = func(facts *pb.Facts) {
			facts.Address, facts.Addresses = c.master, []string{"172.17.0.1", "192.168.1.3", "192.168.7.3", "2001:db8::3"}
		}
		w.members["m2"].describe = func(facts *pb.Facts) { facts.Address = c.other }
		w.pass(time.Second)
		w.start(strings.Replace(pair, "name: g", "name: g, prefer: [member=m1]", 1))
		w.want("g@m1:running#1 g@m2:running#1")
		w.same(w.state.Doc.Groups.Get("k.g").GetMasterAddr(), c.want)
	}
}
