// Package owner has the commands with which an owner takes a machine back, lends it and sees its guests.
package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A wait is mentioned once it is long enough to notice, and then no more often than it can be read.
const mentionAfter, mentionEvery = 200 * time.Millisecond, time.Second

// Member is one that takes its owner's orders.
type Member struct {
	Name string
	Ask  func(ctx context.Context, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error)
}

// FindMembers lists this machine's members, and fails if there is none.
type FindMembers func() ([]Member, error)

// Commands returns them in the order of the help.
func Commands(find FindMembers) []*cobra.Command {
	return []*cobra.Command{reclaimCommand(find), evictCommand(find), lendCommand(find), guestsCommand(find)}
}

// invocation is one owner's command, which needs a fleet only for a member of another machine.
type invocation struct {
	cli.Printer
	find FindMembers
	// name is that of a guest, for a command that takes one before its MEMBER.
	name, member string
	// command is what follows a --.
	command    []string
	members    []Member
	disconnect func()
}

func ownerCommand(use, short string, find FindMembers, run func(context.Context, *invocation) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, GroupID: cli.Owners, Args: cli.Takes}
	cli.JSONFlag(cmd)
	names := strings.Count(use, " NAME ")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		v := &invocation{Printer: cli.PrinterOf(cmd), find: find, disconnect: func() {}}
		defer func() { v.disconnect() }()
		if dash := cmd.ArgsLenAtDash(); dash >= 0 && strings.Contains(use, "--") {
			args, v.command = args[:dash], args[dash:]
		}
		if names > 0 {
			v.name, args = args[0], args[1:]
		}
		if len(args) > 0 {
			// An unset variable must not come to mean every member.
			if v.member = args[0]; v.member == "" {
				return cli.Usage("MEMBER is empty; name one, or leave it out to mean all")
			}
		}
		return run(cmd.Context(), v)
	}
	cmd.ValidArgsFunction = func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(args) > names {
			return nil, cobra.ShellCompDirectiveDefault
		} else if len(args) < names {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		members, _ := find() // Then there is nothing to offer.
		return cli.Map(members, func(d Member) string { return d.Name }), cobra.ShellCompDirectiveNoFileComp
	}
	return cmd
}

func (v *invocation) findMembers() error {
	all, err := v.find()
	v.members = slices.DeleteFunc(slices.Clone(all), func(d Member) bool { return v.member != "" && d.Name != v.member })
	if len(v.members) > 0 || v.member == "" {
		return err
	}
	if err == nil {
		err = fmt.Errorf("this machine has no member %.80q; %s",
			v.member, suggest.Hint(v.member, "members", cli.Map(all, func(d Member) string { return d.Name })))
	}
	// A command runs here, so a reclaim of another machine cannot be tied to it.
	if len(v.command) > 0 {
		return err
	}
	c, errFleet := client.Connect(client.Options{})
	if errFleet != nil {
		return errors.Join(err, fmt.Errorf("nor can the order go over the bus: %w", errFleet))
	}
	v.disconnect = c.Close
	v.members = []Member{{v.member,
		func(ctx context.Context, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error) {
			return c.Order(ctx, v.member, req, waiting)
		}}}
	return nil
}

// ask gives each member its order at the same moment, and keeps in v.members those that obeyed.
// Other people's members are passed over if any is the caller's.
func (v *invocation) ask(ctx context.Context, order func(member int) *pb.OwnerRequest) (loans []*pb.Loan, err error) {
	if v.members == nil {
		if err := v.findMembers(); err != nil {
			return nil, err
		}
	}
	members := v.members
	replies, errs := make([]*pb.OwnerReply, len(members)), make([]error, len(members))
	var asking sync.WaitGroup
	for i, member := range members {
		asking.Go(func() { replies[i], errs[i] = v.await(ctx, member, order(i)) })
	}
	asking.Wait()
	var strangers error
	v.members = []Member{}
	for i, reply := range replies {
		if reply.GetError() != "" {
			errs[i] = errors.New(reply.GetError())
		}
		if reply.GetWarning() != "" {
			v.Remark("warning: %s: %s", members[i].Name, reply.GetWarning())
		}
		switch failure := fmt.Errorf("%s: %w", members[i].Name, errs[i]); {
		case errs[i] == nil:
			loans, v.members = append(loans, reply.GetLoan()), append(v.members, members[i])
		case reply.GetStranger():
			strangers = errors.Join(strangers, failure)
		default:
			err = errors.Join(err, failure)
		}
	}
	if len(loans) == 0 {
		err = cmp.Or(err, strangers)
	}
	return loans, err
}

// await says what an order is waiting for.
func (v *invocation) await(ctx context.Context, member Member, req *pb.OwnerRequest) (*pb.OwnerReply, error) {
	var (
		mu      sync.Mutex
		way     string
		telling sync.WaitGroup
	)
	done := make(chan struct{})
	defer telling.Wait()
	defer close(done)
	telling.Go(func() {
		for told, pause := "", mentionAfter; ; pause = mentionEvery {
			select {
			case <-done:
				return
			case <-time.After(pause):
			}
			mu.Lock()
			now := way
			mu.Unlock()
			if now != told {
				told = now
				v.Tell("%s is waiting for: %s", member.Name, now)
			}
		}
	})
	return member.Ask(ctx, req, func(what []string) {
		mu.Lock()
		defer mu.Unlock()
		way = strings.Join(what, ", ")
	})
}

// report prints what the members that obeyed have said, even if others did not.
func (v *invocation) report(loans []*pb.Loan, err error, text func(*cli.Page)) error {
	if len(loans) == 0 {
		return err
	}
	return errors.Join(v.Result(cli.JSONList(loans), text), err)
}

func gpuList(gpus []uint32) string { return strings.Join(cli.Map(gpus, cli.Number), ",") }

func standingLines(loans []*pb.Loan) func(*cli.Page) {
	return func(out *cli.Page) {
		for _, loan := range loans {
			out.Line("%s", standingLine(loan))
		}
	}
}

// dayAndTime has the day of the week, by which people book.
func dayAndTime(at *timestamppb.Timestamp) string {
	return at.AsTime().Local().Format("Mon 2006-01-02 15:04")
}

func standingLine(loan *pb.Loan) string {
	line := loan.GetMember() + " " + cmp.Or(loan.GetWithheld(), "is lent")
	for _, r := range loan.GetReclaims() {
		var ends []string
		if r.GetUntil() != nil {
			ends = append(ends, cli.Clock(r.GetUntil()))
		}
		if r.GetPid() != 0 {
			ends = append(ends, fmt.Sprintf("%s (pid %d) ends", r.GetCommand(), r.GetPid()))
		}
		until := "until " + cmp.Or(strings.Join(ends, " and until "), "`sublet lend` with no flags")
		switch {
		case len(r.GetGpus()) > 0:
			line += fmt.Sprintf("; GPU %s is reclaimed %s", gpuList(r.GetGpus()), until)
		case len(loan.GetReclaims()) == 1:
			line += " " + until
		default:
			line += "; all of it is reclaimed " + until
		}
	}
	for _, r := range loan.GetBooked() {
		what, until := "all of it", "`sublet lend`"
		if len(r.GetGpus()) > 0 {
			what = "GPU " + gpuList(r.GetGpus())
		}
		if r.GetUntil() != nil {
			until = dayAndTime(r.GetUntil())
		}
		line += fmt.Sprintf("; %s is booked from %s until %s", what, dayAndTime(r.GetFrom()), until)
	}
	for _, e := range loan.GetEvictions() {
		line += fmt.Sprintf("; %s is kept away until %s", e.GetName(), cli.Clock(e.GetUntil()))
	}
	if !loan.GetAgentRunning() {
		line += "; its agent is not running"
	}
	return line
}
