package priority

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *rig) usage() (*pb.UsageReport, error) {
	c, err := client.Connect(client.Options{Home: string(r.Home)})
	r.Must(err)
	defer c.Close()
	return c.Usage(r.t.Context())
}

func TestTheTableFollowsChargesWeightsAndAccounts(t *testing.T) {
	r := newRig(t)
	r.lead()
	r.serve()
	r.awaitTable(map[string]float64{"/alice": 1, "/bob": 1, "/carol": 1})
	r.emit(&pb.Charge{User: "alice", GpuSeconds: 10}, &pb.Charge{User: "bob", CoreSeconds: 50})
	r.awaitTable(map[string]float64{"/alice": 1. / 3, "/bob": 2. / 3, "/carol": 1})
	r.locked(func() { r.accounting.GpuWeight = 1 })
	r.awaitTable(map[string]float64{"/alice": 2. / 3, "/bob": 1. / 3, "/carol": 1})
	// What bob used at the root no longer counts once an account lists him.
	r.locked(func() { r.accounting.Accounts = []*pb.Account{{Name: "lab", Users: []*pb.AccountUser{{Name: "bob"}}}} })
	last := map[string]float64{"/alice": 1. / 3, "lab/bob": 2. / 3, "/carol": 1}
	r.awaitTable(last)
	r.locked(func() { r.accounting.Digest, r.table = "", nil })
	r.awaitTable(last)

	r.awaitRounds(2)
	r.locked(func() {
		if len(r.pushes) != 5 {
			t.Errorf("%d pushes for 5 changes", len(r.pushes))
		}
	})
}

func TestPushesAreASecondApartHoweverOftenItIsHurried(t *testing.T) {
	r := newRig(t)
	r.lead()
	r.serve()
	for deadline, pushes := time.Now().Add(patience), 0; pushes < 2; {
		r.locked(func() { r.accounting.Digest, pushes = "", len(r.pushes) })
		if _, err := r.as("stranger"); fleet.CodeOf(err) != fleet.Forbidden || time.Now().After(deadline) {
			t.Fatalf("after %d pushes a stranger got %v", pushes, err)
		}
	}
	r.locked(func() {
		if gap := r.pushes[1].Sub(r.pushes[0]); gap < time.Second {
			t.Errorf("pushes %v apart", gap)
		}
	})
}

// as asks under a name, as the admin, who may publish under any.
func (r *rig) as(caller string) (*pb.UsagePage, error) {
	nc, page := r.Connect(fleet.Admin).Conn(), &pb.UsagePage{}
	defer nc.Close()
	inbox, err := nc.SubscribeSync(bus.Inbox(caller) + ".reply")
	r.Must(err)
	r.Must(nc.PublishRequest(bus.API(caller, bus.Usage), inbox.Subject, nil))
	msg, err := inbox.NextMsg(patience)
	r.Must(err)
	return page, errors.Join(bus.ProblemIn(msg), bus.Decode(msg.Data, page))
}

func TestUsageIsReportedAsItHasDecayed(t *testing.T) {
	r := newRig(t)
	r.accounting.Accounts = []*pb.Account{
		{Name: "dept"}, {Name: "lab", Parent: "dept", Shares: new(uint32(3)), Users: []*pb.AccountUser{
			{Name: "alice", Shares: new(uint32(0))},
		}},
	}
	r.accounting.Users, r.clock = []string{"alice", "bob"}, r.clock.Add(-week)
	r.emit(&pb.Charge{User: "alice", Account: "lab", Lender: "bob", GpuSeconds: 4 * 3600, CoreSeconds: 8 * 3600},
		&pb.Charge{User: "alice", Account: "lab", Lender: "alice", GpuSeconds: 2 * 3600, MemoryGibSeconds: 2 * 3600})
	r.lead()
	r.serve()
	got, err := r.usage()
	r.Must(err)
	none, used, loan := &pb.ResourceHours{}, &pb.ResourceHours{GpuHours: 3, CoreHours: 4, MemoryGibHours: 1},
		&pb.ResourceHours{GpuHours: 2, CoreHours: 4}
	if diff := cmp.Diff(&pb.UsageReport{
		HalfLife: durationpb.New(week),
		Accounts: []*pb.AccountUsage{
			{Name: "dept", Shares: 1, Used: used, Usage: 34}, {Name: "lab", Parent: "dept", Shares: 3, Used: used, Usage: 34},
		},
		Users: []*pb.UserUsage{
			{Name: "bob", Shares: 1, Used: none, Value: 1}, {Name: "alice", Account: "lab", Used: used, Usage: 34, Value: 0.5},
		},
		People: []*pb.PersonBalance{{Name: "alice", Lent: none, Borrowed: loan}, {Name: "bob", Lent: loan, Borrowed: none}},
	}, got, protocmp.Transform(), cmpopts.EquateApprox(0.001, 0)); diff != "" {
		t.Error(diff)
	}
}

func TestUsageWaitsForALeaderAndOutlastsOne(t *testing.T) {
	r := newRig(t)
	r.serve()
	if _, err := r.usage(); client.Code(err) != client.TryLater || !strings.Contains(err.Error(), "sublet serve leader") {
		t.Errorf("with no leader: %v", err)
	}
	stop := r.lead()
	_, err := r.as("alice")
	r.Must(err)
	r.locked(func() { r.accounting.Users = append(r.accounting.Users, "dave") })
	_, err = r.as("dave")
	r.Must(err)
	stop()
	if page, err := r.as("dave"); err != nil || len(page.GetReport().GetUsers()) != 4 {
		t.Errorf("after the leader: %v, %v", page, err)
	}
}

func longName(i int) string { return fmt.Sprintf("%063d", i) }

func TestThousandsOfUsersAreListedInPages(t *testing.T) {
	const users = 3500
	r := newRig(t)
	account := &pb.Account{Name: longName(0)}
	for i := range users {
		account.Users = append(account.Users, &pb.AccountUser{Name: longName(i)})
	}
	r.accounting.Accounts, r.accounting.Users = []*pb.Account{account}, nil
	r.lead()
	r.serve()
	report, err := r.usage()
	if err != nil || len(report.GetUsers()) != users || len(report.GetAccounts()) != 1 {
		t.Fatalf("%d users, %v", len(report.GetUsers()), err)
	}
	for i, user := range report.GetUsers() {
		if user.GetName() != longName(i) {
			t.Fatalf("row %d is %s", i, user.GetName())
		}
	}
}

func TestALargeTableKeepsTheHeaviestUsers(t *testing.T) {
	var tree fairshare.Tree
	for i := range 9001 {
		tree.Leaves = append(tree.Leaves, fairshare.Leaf{
			Association: fairshare.Association{User: longName(i), Account: longName(0)}, Shares: 1, Usage: float64(i),
		})
	}
	tree.Accounts = []fairshare.Account{{Name: longName(0), Shares: 1}}
	values, err := tree.Values()
	if err != nil {
		t.Fatal(err)
	}
	table := newTable(tree.Leaves, values, time.Now())
	data, err := bus.Encode(table.request())
	if kept := len(table.values); err != nil || len(data) > 512<<10 || kept < 2500 ||
		table.values[0].GetUser() != longName(9001-kept) {
		t.Errorf("%d bytes hold %d rows from %v: %v", len(data), kept, table.values[0], err)
	}
}

func TestItsIdentityReachesNoOtherStoreOrVerb(t *testing.T) {
	r := newRig(t)
	for _, subject := range []string{
		bus.Key("head"), bus.Event(chargedKind), bus.API(fleet.Priority, bus.Apply), bus.API(fleet.Admin, bus.Shares),
		"$JS.API.DIRECT.GET." + bus.FleetStream, "$JS.API.STREAM.PURGE." + bus.FleetStream,
		"$JS.API.STREAM.UPDATE.KV_" + bus.UsageBucket,
	} {
		nc := r.Connect(fleet.Priority).Conn()
		r.Must(errors.Join(nc.Publish(subject, nil), nc.Flush()))
		if !errors.Is(nc.LastError(), nats.ErrPermissionViolation) {
			t.Errorf("it may publish to %s", subject)
		}
	}
}

func TestAReplyIsNeverSentToTheLedger(t *testing.T) {
	r := newRig(t)
	r.lead()
	r.serve()
	admin := r.Connect(fleet.Admin)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	written, err := admin.Conn().SubscribeSync("$KV." + bus.UsageBucket + ".>")
	r.Must(err)
	r.Must(admin.Conn().PublishRequest(bus.API("alice", bus.Usage), "$KV."+bus.UsageBucket+"."+bus.LedgerKey, nil))
	r.Must(bus.Call(ctx, admin.Conn(), bus.API(fleet.Admin, bus.Usage), &pb.ListRequest{}, &pb.UsagePage{}))
	r.awaitRounds(1)
	if count, _, err := written.Pending(); err != nil || count != 0 {
		t.Errorf("%d writes, %v", count, err)
	}
}
