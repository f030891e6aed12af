package owner

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/spec"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// As a shell's.
const exitCannotRun, exitNotFound cli.ExitCode = 126, 127

func reclaimCommand(find FindMembers) *cobra.Command {
	var (
		cmd          *cobra.Command
		gpus         []string
		from, length string
		cancel       bool
	)
	cmd = ownerCommand("reclaim [MEMBER] [-- COMMAND…]", "Take this machine back from its guests, "+
		"and wait until it is free", find, func(ctx context.Context, v *invocation) error {
		if cancel {
			if len(v.command) > 0 || slices.ContainsFunc([]string{"from", "for", "gpu"}, cmd.Flags().Changed) {
				return cli.Usage("--cancel drops all the reclaims that are booked, and takes nothing but a MEMBER")
			}
			req := &pb.OwnerRequest{Order: &pb.OwnerRequest_CancelBooked{CancelBooked: true}}
			loans, err := v.ask(ctx, func(int) *pb.OwnerRequest { return req })
			return v.report(loans, err, standingLines(loans))
		}
		var until *timestamppb.Timestamp
		begins, books := timestamppb.Now(), cmd.Flags().Changed("from")
		if books {
			var err error
			switch begins, err = spec.Moment(from); {
			case err != nil:
				return cli.Usage("--from: %v", err)
			case len(v.command) > 0:
				return cli.Usage("--from books ahead, and so takes no command; say how long with --for")
			case time.Until(begins.AsTime()) <= 0:
				return cli.Usage("--from: %s is not in the future; leave --from out to reclaim now", dayAndTime(begins))
			}
		}
		if cmd.Flags().Changed("for") {
			d, err := units.ParseDuration(length)
			if err != nil {
				return cli.Usage("--for: %v", err)
			} else if d == 0 {
				return cli.Usage("--for: %s is no time at all; leave it out to reclaim until `sublet lend`", length)
			}
			until = timestamppb.New(begins.AsTime().Add(d))
		}
		if cmd.Flags().Changed("gpu") && len(gpus) == 0 {
			gpus = []string{""}
		}
		cards, err := gpuIndexes(gpus)
		if err != nil {
			return err
		}
		if books {
			return v.book(ctx, cards, begins, until)
		}
		return v.reclaim(ctx, cards, until)
	})
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch dash := cmd.ArgsLenAtDash(); {
		case dash == len(args):
			return cli.Usage("COMMAND is missing after --; usage: %s", cmd.UseLine())
		case dash > 1 || dash < 0 && len(args) > 1:
			return cli.Usage("%.80q is one argument too many; "+
				"a command goes after --, as in `sublet reclaim -- python train.py`", args[1])
		}
		return nil
	}
	cmd.Long = cmd.Short + ". It needs no bus, and holds across restarts until `sublet lend`. " +
		"A guest that has nowhere to go stays frozen: it uses no CPU, and leaves if you run short of memory.\n\n" +
		"With a command, it runs that once the machine is free, and the reclaim ends when the command does.\n\n" +
		"With --from it books ahead, and returns at once. " +
		"Until then the machine takes only work that will have ended by that time, or that can leave without a loss."
	cmd.Flags().StringSliceVar(&gpus, "gpu", nil, "take back only the GPU with index `N`; may be repeated")
	cmd.Flags().StringVar(&from, "from", "", "begin at this `TIME`, such as 19:00, 'fri 18:00' or '2030-01-31 9:00'")
	cmd.Flags().BoolVar(&cancel, "cancel", false, "drop the reclaims that are booked and have not begun")
	cmd.Flags().StringVar(&length, "for", "",
		"lend it again after this `DURATION`; with a command, no sooner than that ends")
	return cmd
}

func gpuIndexes(typed []string) (cards []uint32, err error) {
	for _, text := range typed {
		n, err := strconv.ParseUint(text, 10, 16)
		if err != nil {
			return nil, cli.Usage("--gpu: %.80q is not a GPU's index; write one such as 0, as nvidia-smi numbers them", text)
		}
		cards = append(cards, uint32(n))
	}
	return cards, nil
}

func (v *invocation) book(ctx context.Context, cards []uint32, from, until *timestamppb.Timestamp) error {
	shares, err := v.shareOut(ctx, cards)
	if err != nil {
		return err
	}
	loans, err := v.ask(ctx, func(member int) *pb.OwnerRequest {
		return &pb.OwnerRequest{
			Order: &pb.OwnerRequest_Book{Book: &pb.Reclaim{Gpus: shares[member], From: from, Until: until}},
		}
	})
	return v.report(loans, err, standingLines(loans))
}

func (v *invocation) reclaim(ctx context.Context, cards []uint32, until *timestamppb.Timestamp) error {
	var program, name string
	if len(v.command) > 0 {
		var err error
		if program, err = exec.LookPath(v.command[0]); err != nil && !errors.Is(err, exec.ErrDot) {
			return v.cannotRun(err)
		}
		name = strings.ToValidUTF8(filepath.Base(program), "?")
	}
	shares, err := v.shareOut(ctx, cards)
	if err != nil {
		return err
	}
	loans, err := v.ask(ctx, func(member int) *pb.OwnerRequest {
		return &pb.OwnerRequest{
			Order: &pb.OwnerRequest_Reclaim{Reclaim: &pb.Reclaim{Gpus: shares[member], Until: until, Command: name}},
		}
	})
	if program == "" && ctx.Err() != nil {
		v.Tell("stopped waiting; a reclaim that was made still holds, and `sublet lend` ends it")
	}
	if program != "" {
		v.Stdout = v.Stderr
	}
	err = v.report(loans, err, standingLines(loans))
	if err != nil {
		return err
	}
	if program == "" {
		v.tellOfParked(ctx)
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	// The reclaim is tied to this process. By becoming the command it hands over the terminal, signals and exit status,
	// and cannot die before it.
	return v.cannotRun(syscall.Exec(program, v.command, os.Environ()))
}

func (v *invocation) cannotRun(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		v.Tell("cannot run %.200q: it or its interpreter was not found; check its name, or give its path", v.command[0])
		return exitNotFound
	}
	v.Tell("cannot run %.200q (%v); check that it is executable, and that a script has a #! line", v.command[0], err)
	return exitCannotRun
}

// shareOut narrows the command to the members that lend these GPUs, and gives each its own.
// It changes nothing, so that a mistake costs no guest anything.
func (v *invocation) shareOut(ctx context.Context, cards []uint32) (map[int][]uint32, error) {
	if len(cards) == 0 {
		return nil, nil
	}
	loans, err := v.ask(ctx, func(int) *pb.OwnerRequest {
		return &pb.OwnerRequest{Order: &pb.OwnerRequest_Look{Look: true}}
	})
	if err != nil {
		return nil, err
	}
	var (
		members []Member
		lent    []uint32
	)
	shares := map[int][]uint32{}
	for i, loan := range loans {
		lent = append(lent, loan.GetGpus()...)
		if own := slices.DeleteFunc(slices.Clone(cards),
			func(card uint32) bool { return !slices.Contains(loan.GetGpus(), card) }); len(own) > 0 {
			shares[len(members)] = own
			members = append(members, v.members[i])
		}
	}
	names := strings.Join(cli.Map(loans, (*pb.Loan).GetMember), " or ")
	for _, card := range cards {
		if len(lent) == 0 {
			return nil, fmt.Errorf("--gpu: no GPU is lent by %s; leave --gpu out to reclaim the machine", names)
		} else if !slices.Contains(lent, card) {
			return nil, fmt.Errorf("--gpu: GPU %d is not lent by %s; choose from %s", card, names, gpuList(lent))
		}
	}
	v.members = members
	return shares, nil
}
