package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func statusCommand() *cobra.Command {
	return cli.Command("status", "Sum up the fleet", func(ctx context.Context, s *cli.Session) error {
		st, err := s.Status(ctx)
		if err != nil {
			return err
		}
		st.Gained, err = s.Gained(ctx)
		return s.Result(st, func(out *cli.Page) {
			moves := fmt.Sprint(st.GetMovesRunning(), " under way")
			if st.GetPaused() {
				moves += "; the rebalancer is paused"
			}
			out.Table("",
				[]string{"leader", fmt.Sprintf("%s, in epoch %d at version %d", st.GetLeader(), st.GetEpoch(), st.GetVersion())},
				[]string{"members", fmt.Sprintf("%d of %d up, %d busy", st.GetMembersUp(), st.GetMembers(), st.GetMembersBusy())},
				[]string{"work", fmt.Sprintf("%s, %d of %s running",
					units.Count(st.GetPrograms(), "program")+", "+units.Count(st.GetTasks(), "task"),
					st.GetPlacementsRunning(), units.Count(st.GetPlacements(), "placement"))},
				[]string{"moves", moves},
				[]string{"gained", gainedText(st.GetGained(), err)},
			)
		})
	})
}

func membersCommand() *cobra.Command {
	return cli.Command("members", "List members, with their owners' and guests' load",
		func(ctx context.Context, s *cli.Session) error {
			members, err := s.Members(ctx, client.MemberOptions{})
			if err != nil {
				return err
			}
			return s.Result(cli.JSONList(members), func(out *cli.Page) {
				out.List("NAME|STATE|OWNER|CPUS|SPEED|OWNER USES|GUESTS USE|PLACED|CPU BOOKED|MEMORY BOOKED|DISK ROOM|LABELS",
					cli.Map(members, memberRow))
				if rows := slices.Concat(cli.Map(members, cardRows)...); len(rows) > 0 {
					out.Line("")
					out.List("MEMBER|GPU|MODEL|SPEED|MEMORY BOOKED|HELD BY|OWNER USES|GUESTS USE|STATE", rows)
				}
				for _, m := range members {
					memberNotes(out, m)
				}
			})
		})
}

func memberNotes(out *cli.Page, m *pb.MemberView) {
	if why := m.GetFacts().GetWithheld(); why != "" {
		out.Line("%s %s", m.GetName(), why)
	}
	if why := m.GetFailing(); why != "" {
		out.Line("%s %s", m.GetName(), why)
	}
	if users := m.GetFacts().GetUsers(); len(users) > 0 {
		out.Line("%s is lent only to %s", m.GetName(), strings.Join(users, ", "))
	}
	if from := m.GetFacts().GetReclaimedFrom(); from != nil {
		out.Line("%s is booked by its owner from %s", m.GetName(), cli.Clock(from))
	}
	if why := m.GetFacts().GetNoGpus(); why != "" {
		out.Line("%s lends no GPU: %s", m.GetName(), why)
	}
	if why := m.GetFacts().GetCannotPark(); why != "" {
		out.Line("%s stops GPU guests instead of parking them: %s", m.GetName(), why)
	}
	if fault := m.GetFacts().GetFault(); fault != "" {
		out.Line("%s cannot run guests: %s", m.GetName(), fault)
	}
	if !fleet.Confines(m.GetFacts().GetConfinement()) {
		out.Line("%s cannot confine guests, so it takes only its owner's work; `sublet doctor %s` says why",
			m.GetName(), m.GetName())
	}
}

func memberRow(m *pb.MemberView) []string {
	facts, state := m.GetFacts(), fleet.Word(m.GetState())
	if m.GetBusy() {
		state += ",busy"
	}
	if m.GetFailing() != "" {
		state += ",failing"
	}
	if facts.GetWithheld() != "" {
		state += ",withheld"
	}
	switch {
	case m.GetRemoved():
		state += ",revoked"
	case m.GetDraining():
		state += ",drained"
	case m.GetCordoned():
		state += ",cordoned"
	}
	var owner, guests, disk string
	if load := m.GetLoad(); load != nil {
		owner, guests, disk =
			cli.Percent(load.GetCpuOwner()), cli.Percent(load.GetCpuGuests()), units.Size(load.GetDiskRoomBytes())
	}
	labels := cli.Map(slices.Sorted(maps.Keys(facts.GetLabels())),
		func(key string) string { return key + "=" + facts.GetLabels()[key] })
	return []string{
		m.GetName(), state, facts.GetOwner(), facts.GetCpus(), speedText(m.GetCoreSpeed()),
		owner, guests, cli.Number(m.GetPlacements()),
		units.Cores(m.GetBooked().GetCpuMillis()) + "/" + cli.Number(facts.GetCores()),
		units.Size(m.GetBooked().GetMemoryBytes()) + "/" + units.Size(facts.GetMemoryBytes()), disk,
		strings.Join(labels, ","),
	}
}

func speedText(speed uint32) string {
	if speed == 0 {
		return ""
	}
	return cli.Number(speed)
}

func cardRows(m *pb.MemberView) [][]string {
	return cli.Map(m.GetGpus(), func(card *pb.GpuView) []string {
		var owner, guests string
		if load := card.GetLoad(); load != nil {
			owner = cli.Percent(load.GetOwnerShare()) + ", " + units.Size(load.GetOwnerMemoryBytes())
			guests = cli.Percent(load.GetGuestsShare()) + ", " + units.Size(load.GetGuestsMemoryBytes())
		}
		state := "free"
		switch {
		case card.GetBlocked() != "":
			state = strings.TrimPrefix(card.GetBlocked(), "is ")
		case m.GetFacts().GetWithheld() != "":
			state = "withheld"
		case m.GetState() != pb.MemberState_MEMBER_STATE_UP:
			state = "down"
		case card.GetBookedBytes() > 0:
			state = "lent"
		}
		booked := units.Size(card.GetBookedBytes()) + "/" + units.Size(card.GetMemoryBytes())
		return []string{
			m.GetName(), cli.Number(card.GetIndex()), card.GetModel(), speedText(card.GetSpeed()),
			booked, strings.Join(card.GetUsers(), ","),
			owner, guests, state,
		}
	})
}

func cordonCommand() *cobra.Command {
	return cli.Command("cordon MEMBER", "Keep new work off a member", func(ctx context.Context, s *cli.Session) error {
		return s.Effects(s.Cordon(ctx, s.Args[0]))
	})
}

func uncordonCommand() *cobra.Command {
	return cli.Command("uncordon MEMBER", "Lift a cordon or a drain", func(ctx context.Context, s *cli.Session) error {
		return s.Effects(s.Uncordon(ctx, s.Args[0]))
	})
}

func drainCommand() *cobra.Command {
	var detach bool
	cmd := cli.Command("drain MEMBER", "Cordon a member, and wait until its guests have moved or stopped",
		func(ctx context.Context, s *cli.Session) error {
			name := s.Args[0]
			reply, err := s.Drain(ctx, name)
			if err != nil || detach {
				return s.Effects(reply, err)
			}
			s.Remark("waiting for the guests of %s to move or stop; `sublet moves` and `sublet why NAME` show how that goes",
				name)
			member, err := s.AwaitDrained(ctx, name)
			switch {
			case err != nil:
				return err
			case member == nil:
				return fmt.Errorf("%s has left the fleet meanwhile; `sublet ps` shows where its guests are", name)
			case !member.GetDraining():
				return fmt.Errorf("%s was uncordoned before it was empty", name)
			case member.GetGuests() > 0:
				return fmt.Errorf("%s is marked as drained, but it is down and its guests may still be running; "+
					"`sublet ps` shows them as lost", name)
			case member.GetPlacements() > 0:
				s.Remark("%s could not move, and stopped on %s with files kept; `sublet why NAME` says what each waits for",
					units.Count(member.GetPlacements(), "placement"), name)
			}
			return s.Effects(reply, nil)
		})
	cmd.Flags().BoolVar(&detach, "detach", false, "do not wait")
	return cmd
}

func envCommand() *cobra.Command {
	cmd := cli.Command("env", "Print the exports with which the nats CLI reaches this fleet",
		func(_ context.Context, s *cli.Session) error {
			env, err := s.Env()
			if err != nil {
				return err
			}
			return s.Result(env, func(out *cli.Page) {
				for _, name := range slices.Sorted(maps.Keys(env)) {
					out.WriteString("export " + name + "=" + words.Quoted(env[name]) + "\n")
				}
			})
		})
	cmd.Example = "  eval \"$(sublet env)\"\n  nats sub 'sublet.>'\n  nats kv ls fleet\n  nats micro ls"
	return cmd
}

func versionCommand(release string) *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print this program's release", Args: cli.Takes}
	cli.JSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		platform := runtime.GOOS + "/" + runtime.GOARCH
		return cli.PrinterOf(cmd).Result(
			cli.Object{{"version", release}, {"go", runtime.Version()}, {"platform", platform}, {"format", fleet.Format}},
			func(out *cli.Page) { out.Line("sublet %s (%s, %s)", release, runtime.Version(), platform) },
		)
	}
	return cmd
}

// gainedText is what guests have made of time in which the machines would have stood idle.
func gainedText(gained *pb.Gained, err error) string {
	switch {
	case errors.Is(err, client.ErrUnavailable):
		return "unknown, as the metrics service does not answer"
	case err != nil:
		return "unknown: " + err.Error()
	case gained.GetSince() == nil:
		return "nothing yet"
	}
	text := words.Hours(gained.GetCoreHours().GetGuests()) + " core-hours"
	if gained.GetGpuHours().GetCapacity() > 0 {
		text = words.Hours(gained.GetGpuHours().GetGuests()) + " GPU-hours and " + text
	}
	return fmt.Sprintf("%s from idle machines since %s", text, gained.GetSince().AsTime().Local().Format(time.DateOnly))
}
