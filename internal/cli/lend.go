package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// leastIdle is more than the 8 seconds by which a terminal's access time may lag.
	leastIdle = 10 * time.Second
	maxUsers  = 256
)

var lendFlags = []struct {
	name, field, help string
	set               func(terms *pb.Lending, text string) error
}{
	{"hours", "hours", "lend only in these `RANGES` of local time, such as 19:00-08:00,12:00-13:00", setHours},
	{"idle", "idle", "lend only once the keyboard has been idle for this `DURATION`", setIdle},
	{"users", "users", "run only the work of this `LIST` of the fleet's users", setUsers},
	{"disk", "disk_bytes", "the `SIZE` of disk that guests may fill between them", func(terms *pb.Lending, text string) (err error) {
		if terms.DiskBytes, err = units.ParseSize(text); err == nil && terms.GetDiskBytes() < units.MiB {
			return errors.New("less than 1MiB is no room for any guest; to lend nothing, use `sublet reclaim`")
		}
		return err
	}},
	{"gpu-reserve", "gpu_reserve_bytes", "the `SIZE` of memory to keep free on each GPU", func(terms *pb.Lending, text string) (err error) {
		terms.GpuReserveBytes, err = units.ParseSize(text)
		return err
	}},
}

func setHours(terms *pb.Lending, text string) error {
	hours, err := units.ParseHours(text)
	terms.Hours = hours.String()
	return err
}

func setIdle(terms *pb.Lending, text string) error {
	idle, err := units.ParseDuration(text)
	if err == nil && idle < leastIdle {
		return fmt.Errorf("%s is too brief to tell typing from idleness; give %s or more", text, units.Duration(leastIdle))
	}
	terms.Idle = durationpb.New(idle)
	return err
}

func setUsers(terms *pb.Lending, text string) error {
	users := mapped(strings.Split(text, ","), strings.TrimSpace)
	for _, user := range users {
		if err := fleet.CheckName(user); err != nil {
			return err
		}
	}
	slices.Sort(users)
	if terms.Users = slices.Compact(users); len(terms.GetUsers()) > maxUsers {
		return fmt.Errorf("there are more than %d; name fewer", maxUsers)
	}
	return nil
}

// LendCommand ends reclaims and sets the terms.
func LendCommand(find FindDesks) *cobra.Command {
	var cmd *cobra.Command
	cmd = ownerCommand("lend [MEMBER]", "Lend this machine again, and set the terms", find, func(ctx context.Context, v *visit) error {
		change := &pb.LendingChange{Terms: &pb.Lending{}}
		for _, f := range lendFlags {
			flag := cmd.Flags().Lookup(f.name)
			if flag.Changed {
				change.Fields = append(change.Fields, f.field)
			}
			if text := flag.Value.String(); text != "" {
				if err := f.set(change.GetTerms(), text); err != nil {
					return Usage("--%s: %v (--%s '' clears it)", f.name, err, f.name)
				}
			}
		}
		loans, err := v.ask(ctx, func(int) *pb.OwnerRequest { return &pb.OwnerRequest{Order: &pb.OwnerRequest_Lend{Lend: change}} })
		return v.report(loans, err, func(out *page) {
			for _, loan := range loans {
				out.line("%s", standingLine(loan))
				out.table("  ", termRows(loan.GetTerms())...)
			}
		})
	})
	cmd.Long = "End every reclaim, change the terms that are named, and print them all. A flag given as '' clears its term."
	for _, f := range lendFlags {
		cmd.Flags().String(f.name, "", f.help)
	}
	return cmd
}

func termRows(terms *pb.Lending) [][]string {
	size := func(n uint64, none string) string {
		if n == 0 {
			return none
		}
		return units.Size(n)
	}
	idle := "not required"
	if terms.GetIdle() != nil {
		idle = units.Duration(terms.GetIdle().AsDuration())
	}
	return [][]string{
		{"hours", cmp.Or(terms.GetHours(), "always")},
		{"idle", idle},
		{"users", cmp.Or(strings.Join(terms.GetUsers(), ","), "everyone")},
		{"disk", size(terms.GetDiskBytes(), "no cap")},
		{"gpu-reserve", size(terms.GetGpuReserveBytes(), "none")},
	}
}
