package queue

import (
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// fairShare holds the priority service's last table.
// A user who is not in it has used nothing, and so has the best value.
type fairShare struct {
	Base
	doc    *fleet.Document
	values map[Association]float64
}

func newFairShare(doc *fleet.Document) *fairShare { return &fairShare{doc: doc} }

func (*fairShare) Name() string { return "fairshare" }

func (f *fairShare) Precedence(t *Ticket) (float64, string) {
	if t.Account != "" && !f.doc.Accounts.Lists(t.Account, t.User) {
		return 0, "the account " + t.Account + " no longer lists " + t.User
	}
	return 0, ""
}

func (f *fairShare) Standing(a Association) float64 {
	value, known := f.values[a]
	if !known {
		value = 1
	}
	return value * f.doc.Settings().Queue.FairShare.Hours()
}

func (f *fairShare) Receive(data proto.Message) Recompute {
	table, ok := data.(*pb.FairShares)
	if !ok {
		return Recompute{}
	}
	f.values = make(map[Association]float64, len(table.GetValues()))
	for _, share := range table.GetValues() {
		if value := share.GetValue(); value >= 0 && value <= 1 {
			f.values[Association{share.GetUser(), share.GetAccount()}] = value
		}
	}
	return Recompute{AllAccounts: true}
}
