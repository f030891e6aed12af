// Package lending reads and words an owner's terms, alike for the commands and the dashboard.
package lending

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// leastIdle is more than the 8 seconds by which a terminal's access time may lag.
	leastIdle = 10 * time.Second
	// leastGPUIdle is more than the time between two samples of a card.
	leastGPUIdle = 5 * time.Second
	maxUsers     = 256
)

// DefaultGPUIdle outlasts a pause for thought or for lunch.
const DefaultGPUIdle = time.Hour

// Term is one of the terms on which a member is lent.
type Term struct {
	// Name is its flag's, and Unset is what holds without it.
	Name, Help, Unset string
	// Text gives its value as it would be typed, or "".
	Text func(*pb.Lending) string

	field string
	set   func(terms *pb.Lending, text string) error
}

// Terms lists them all.
var Terms = []Term{
	{"hours", "lend only in these `RANGES` of local time, such as 19:00-08:00,12:00-13:00", "always",
		(*pb.Lending).GetHours, "hours", setHours},
	{"idle", "lend only once the keyboard has been idle for this `DURATION`", "not required",
		func(terms *pb.Lending) string { return durationText(terms.GetIdle()) }, "idle", setIdle},
	{"users", "run only the work of this `LIST` of the fleet's users", "everyone",
		func(terms *pb.Lending) string { return strings.Join(terms.GetUsers(), ",") }, "users", setUsers},
	{"disk", "the `SIZE` of disk that guests may fill between them", "no cap",
		func(terms *pb.Lending) string { return sizeText(terms.GetDiskBytes()) }, "disk_bytes", setDisk},
	{"gpu-reserve", "the `SIZE` of memory to keep free on each GPU", "none",
		func(terms *pb.Lending) string { return sizeText(terms.GetGpuReserveBytes()) }, "gpu_reserve_bytes", setReserve},
	{"gpu-idle", "lend a GPU's free memory once your processes on it have been idle for this `DURATION`",
		units.Duration(DefaultGPUIdle),
		func(terms *pb.Lending) string { return durationText(terms.GetGpuIdle()) }, "gpu_idle", setGPUIdle},
	{"hold", "whether your process waits, a minute at most, for guests to leave a GPU that it opens: `true|false`", "true",
		func(terms *pb.Lending) string { return map[bool]string{true: "false"}[terms.GetNoHold()] }, "no_hold", setHold},
}

// Change adds the term to a change. An empty text clears it.
func (t Term) Change(change *pb.LendingChange, text string) error {
	change.Terms, change.Fields = cmp.Or(change.GetTerms(), &pb.Lending{}), append(change.Fields, t.field)
	if text == "" {
		return nil
	}
	return t.set(change.GetTerms(), text)
}

func durationText(d *durationpb.Duration) string {
	if d == nil {
		return ""
	}
	return units.Duration(d.AsDuration())
}

func sizeText(n uint64) string {
	if n == 0 {
		return ""
	}
	return units.Size(n)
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
	users := strings.Split(text, ",")
	for i, user := range users {
		users[i] = strings.TrimSpace(user)
		if err := fleet.CheckName(users[i]); err != nil {
			return err
		}
	}
	slices.Sort(users)
	if terms.Users = slices.Compact(users); len(terms.GetUsers()) > maxUsers {
		return fmt.Errorf("there are more than %d; name fewer", maxUsers)
	}
	return nil
}

func setDisk(terms *pb.Lending, text string) (err error) {
	if terms.DiskBytes, err = units.ParseSize(text); err == nil && terms.GetDiskBytes() < units.MiB {
		return errors.New("less than 1MiB is no room for any guest; to lend nothing, use `sublet reclaim`")
	}
	return err
}

func setReserve(terms *pb.Lending, text string) (err error) {
	terms.GpuReserveBytes, err = units.ParseSize(text)
	return err
}

func setGPUIdle(terms *pb.Lending, text string) error {
	idle, err := units.ParseDuration(text)
	if err == nil && idle < leastGPUIdle {
		return fmt.Errorf("%s is too brief to tell work from idleness; give %s or more", text, units.Duration(leastGPUIdle))
	}
	terms.GpuIdle = durationpb.New(idle)
	return err
}

func setHold(terms *pb.Lending, text string) error {
	hold, err := strconv.ParseBool(text)
	if terms.NoHold = !hold; err != nil {
		return fmt.Errorf("%.80q is neither true nor false; write one of those", text)
	}
	return nil
}
