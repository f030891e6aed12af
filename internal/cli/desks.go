package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A wait is mentioned once it is long enough to notice, and then no more often than it can be read.
const mentionAfter, mentionEvery = 200 * time.Millisecond, time.Second

// Desk takes the owner's orders for one member.
type Desk struct {
	Member string
	Ask    func(ctx context.Context, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error)
}

// FindDesks lists this machine's members, and fails if there is none.
type FindDesks func() ([]Desk, error)

// visit is one owner's command, which needs a fleet only for a member of another machine.
type visit struct {
	printer
	find   FindDesks
	member string
	// command is what follows a --.
	command []string
	desks   []Desk
	hangUp  func()
}

func ownerCommand(use, short string, find FindDesks, run func(context.Context, *visit) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, GroupID: Owners, Args: Takes}
	jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		v := &visit{printer: printerOf(cmd), find: find, hangUp: func() {}}
		defer func() { v.hangUp() }()
		if dash := cmd.ArgsLenAtDash(); dash >= 0 && strings.Contains(use, "--") {
			args, v.command = args[:dash], args[dash:]
		}
		if len(args) > 0 {
			// An unset variable must not come to mean every member.
			if v.member = args[0]; v.member == "" {
				return Usage("MEMBER is empty; name one, or leave it out to mean all")
			}
		}
		return run(cmd.Context(), v)
	}
	cmd.ValidArgsFunction = func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveDefault
		}
		desks, _ := find() // Then there is nothing to offer.
		return mapped(desks, func(d Desk) string { return d.Member }), cobra.ShellCompDirectiveNoFileComp
	}
	return cmd
}

func (v *visit) findDesks() error {
	all, err := v.find()
	v.desks = slices.DeleteFunc(slices.Clone(all), func(d Desk) bool { return v.member != "" && d.Member != v.member })
	if len(v.desks) > 0 || v.member == "" {
		return err
	}
	if err == nil {
		err = fmt.Errorf("this machine has no member %.80q; %s", v.member, suggest.Hint(v.member, "members", mapped(all, func(d Desk) string { return d.Member })))
	}
	// A command runs here, so a reclaim of another machine cannot be tied to it.
	if len(v.command) > 0 {
		return err
	}
	c, errFleet := client.Connect(client.Options{})
	if errFleet != nil {
		return errors.Join(err, fmt.Errorf("nor can the order go over the bus: %w", errFleet))
	}
	v.hangUp = c.Close
	v.desks = []Desk{{v.member, func(ctx context.Context, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error) {
		return c.Order(ctx, v.member, req, waiting)
	}}}
	return nil
}

// ask gives each desk its order at the same moment, and keeps in v.desks those that obeyed. Other people's members are passed over if any is the caller's.
func (v *visit) ask(ctx context.Context, order func(desk int) *pb.OwnerRequest) (loans []*pb.Loan, err error) {
	if v.desks == nil {
		if err := v.findDesks(); err != nil {
			return nil, err
		}
	}
	desks := v.desks
	replies, errs := make([]*pb.OwnerReply, len(desks)), make([]error, len(desks))
	var asking sync.WaitGroup
	for i, desk := range desks {
		asking.Go(func() { replies[i], errs[i] = v.await(ctx, desk, order(i)) })
	}
	asking.Wait()
	var strangers error
	v.desks = []Desk{}
	for i, reply := range replies {
		if reply.GetError() != "" {
			errs[i] = errors.New(reply.GetError())
		}
		if reply.GetWarning() != "" {
			v.remark("warning: %s: %s", desks[i].Member, reply.GetWarning())
		}
		switch failure := fmt.Errorf("%s: %w", desks[i].Member, errs[i]); {
		case errs[i] == nil:
			loans, v.desks = append(loans, reply.GetLoan()), append(v.desks, desks[i])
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
func (v *visit) await(ctx context.Context, desk Desk, req *pb.OwnerRequest) (*pb.OwnerReply, error) {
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
				v.tell("%s is waiting for: %s", desk.Member, now)
			}
		}
	})
	return desk.Ask(ctx, req, func(what []string) {
		mu.Lock()
		defer mu.Unlock()
		way = strings.Join(what, ", ")
	})
}

// report prints what the members that obeyed have said, even if others did not.
func (v *visit) report(loans []*pb.Loan, err error, text func(*page)) error {
	if len(loans) == 0 {
		return err
	}
	return errors.Join(v.result(jsonList(loans), text), err)
}

func gpuList(gpus []uint32) string { return strings.Join(mapped(gpus, number), ",") }

func standingLine(loan *pb.Loan) string {
	line := loan.GetMember() + " " + cmp.Or(loan.GetWithheld(), "is lent")
	for _, r := range loan.GetReclaims() {
		var ends []string
		if r.GetUntil() != nil {
			ends = append(ends, clock(r.GetUntil()))
		}
		if r.GetPid() != 0 {
			ends = append(ends, fmt.Sprintf("%s (pid %d) ends", r.GetCommand(), r.GetPid()))
		}
		until := "until " + cmp.Or(strings.Join(ends, " and until "), "`sublet lend`")
		switch {
		case len(r.GetGpus()) > 0:
			line += fmt.Sprintf("; GPU %s is reclaimed %s", gpuList(r.GetGpus()), until)
		case len(loan.GetReclaims()) == 1:
			line += " " + until
		default:
			line += "; all of it is reclaimed " + until
		}
	}
	if !loan.GetAgentRunning() {
		line += "; its agent is not running"
	}
	return line
}
