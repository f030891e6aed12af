package admin

import (
	"context"
	"encoding/csv"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	exportTables = []string{"members", "gpus", "fleet", "tasks", "moves"}
	exportSteps  = []time.Duration{time.Minute, 10 * time.Minute, time.Hour, 24 * time.Hour}
)

// export is `usage --csv`.
type export struct {
	csv             bool
	of, since, step string
	members         []string

	request *pb.UseRequest
}

func (e *export) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&e.csv, "csv", false, "print history as CSV: what was measured, not what was booked")
	flags.StringVar(&e.of, "of", "members", "with --csv, the `TABLE`: "+strings.Join(exportTables, ", "))
	flags.StringVar(&e.since, "since", "30d", "with --csv, how far back to go, as a `DURATION`")
	flags.StringVar(&e.step, "step", "1h",
		"with --csv, the `PERIOD` of a row: 1m, 10m, 1h or 1d; older use is only kept in longer ones")
	flags.StringSliceVar(&e.members, "member", nil, "with --csv, only this `MEMBER`; may be repeated")
	cmd.Example = "  sublet usage\n  sublet usage --csv --of gpus --step 1d >gpus.csv\n" +
		"  sublet usage --csv --of tasks --since 7d"
	cmd.PreRunE = func(*cobra.Command, []string) error { return e.check(flags.Changed) }
}

func (e *export) check(given func(flag string) bool) error {
	for _, flag := range []string{"of", "since", "step", "member"} {
		if given(flag) && !e.csv {
			return cli.Usage("--%s is for history, which is printed as CSV; add --csv", flag)
		}
	}
	back, errSince := units.ParseDuration(e.since)
	step, errStep := units.ParseDuration(e.step)
	switch {
	case e.csv && given("json"):
		return cli.Usage("--csv and --json are two formats; choose one")
	case !slices.Contains(exportTables, e.of):
		return cli.Usage("--of: there is no table %.80q; %s", e.of, suggest.Hint(e.of, "tables", exportTables))
	case errSince != nil:
		return cli.Usage("--since: %v", errSince)
	case errStep != nil || !slices.Contains(exportSteps, step):
		return cli.Usage("--step: history has no periods of %.80q; choose 1m, 10m, 1h or 1d", e.step)
	case given("step") && (e.of == "tasks" || e.of == "moves"):
		return cli.Usage("--step is for members, gpus and fleet; %s have a row each", e.of)
	case given("member") && e.of != "members" && e.of != "gpus":
		return cli.Usage("--member is for members and gpus, not for %s", e.of)
	}
	for _, member := range e.members {
		if err := fleet.CheckName(member); err != nil {
			return cli.Usage("--member: %v", err)
		}
	}
	e.request = &pb.UseRequest{
		Since: timestamppb.New(time.Now().Add(-back)), Step: durationpb.New(step), Members: e.members, Fleet: e.of == "fleet",
	}
	return nil
}

func (e *export) run(ctx context.Context, s *cli.Session) (err error) {
	since, out := e.request.GetSince().AsTime(), &csvTable{out: s.Stdout}
	seen := fleet.Set{}
	switch e.of {
	case "tasks":
		out.titles = "ended,keyspace,name,kind,user,account,result,exit_code,created,started,subtasks,cpu,gpus,command,error"
		err = s.FinishedTasks(ctx, since, func(t *pb.FinishedTask) error { return out.row(taskCells(t)) })
	case "moves":
		out.titles = "ended,id,keyspace,programs,from,to,cause,forced,result,started,gap_ms,bytes,trace_id,why,outcome"
		err = s.FinishedMoves(ctx, since, func(m *pb.Move) error { return out.row(moveCells(m)) })
	case "gpus":
		out.titles = "start,minutes,member,gpu," + hoursTitles("gpu") + "," + hoursTitles("memory_gib")
		err = s.Use(ctx, e.request, func(u *pb.MemberUse) (err error) {
			seen.Add(u.GetMember())
			for _, card := range u.GetCards() {
				err = out.row(slices.Concat(periodCells(u), []string{cli.Number(card.GetIndex())}, hoursCells(card.GetGpuHours()),
					hoursCells(card.GetMemoryGibHours())))
			}
			return err
		})
	default:
		out.titles = "start,minutes,member,up_hours," + hoursTitles("core") + "," + hoursTitles("gpu") + "," +
			hoursTitles("memory_gib") +
			",cpu_stall_hours,memory_stall_hours,io_stall_hours"
		err = s.Use(ctx, e.request, func(u *pb.MemberUse) error {
			seen.Add(u.GetMember())
			return out.row(useCells(u))
		})
	}
	if err != nil {
		return err
	}
	for _, member := range e.members {
		if !seen.Has(member) {
			s.Remark("warning: history has nothing of %s in the last %s; `sublet members` lists the names", member, e.since)
		}
	}
	return out.close()
}

// csvTable prints nothing until it has a row or is closed, so that a failure leaves no file that looks like an
// empty history.
type csvTable struct {
	out    io.Writer
	titles string
	csv    *csv.Writer
}

func (s *csvTable) begin() error {
	if s.csv != nil {
		return nil
	}
	s.csv = csv.NewWriter(s.out)
	return s.csv.Write(strings.Split(s.titles, ","))
}

func (s *csvTable) row(cells []string) error {
	return errors.Join(s.begin(), s.csv.Write(cli.Map(cells, escapeFormula)))
}

func (s *csvTable) close() error {
	if err := s.begin(); err != nil {
		return err
	}
	s.csv.Flush()
	return s.csv.Error()
}

// escapeFormula keeps a spreadsheet from taking text for a formula.
// No number in history is negative, so none is touched.
func escapeFormula(cell string) string {
	cell = cli.Plain(cell)
	if start := strings.TrimSpace(cell); start != "" && strings.ContainsRune("=+-@＝＋－＠", []rune(start)[0]) {
		return "'" + cell
	}
	return cell
}

func instant(at *timestamppb.Timestamp) string {
	if at == nil {
		return ""
	}
	return at.AsTime().Format(time.RFC3339)
}

func decimal(f float64) string {
	return strings.TrimSuffix(strings.TrimRight(strconv.FormatFloat(f, 'f', 6, 64), "0"), ".")
}

func hoursTitles(of string) string {
	return of + "_hours,owner_" + of + "_hours,guests_" + of + "_hours"
}

func hoursCells(h *pb.Hours) []string {
	return []string{decimal(h.GetCapacity()), decimal(h.GetOwner()), decimal(h.GetGuests())}
}

func periodCells(u *pb.MemberUse) []string {
	return []string{instant(u.GetStart()), decimal(u.GetLength().AsDuration().Minutes()), u.GetMember()}
}

func useCells(u *pb.MemberUse) []string {
	return slices.Concat(periodCells(u), []string{decimal(u.GetUpHours())}, hoursCells(u.GetCoreHours()),
		hoursCells(u.GetGpuHours()), hoursCells(u.GetMemoryGibHours()),
		[]string{decimal(u.GetCpuStallHours()), decimal(u.GetMemoryStallHours()), decimal(u.GetIoStallHours())})
}

func taskCells(t *pb.FinishedTask) []string {
	return []string{
		instant(t.GetEndedAt()), t.GetKeyspace(), t.GetName(), t.GetKind(), t.GetUser(), t.GetAccount(), t.GetResult(),
		cli.Number(t.GetExitCode()),
		instant(t.GetCreatedAt()), instant(t.GetStartedAt()), cli.Number(t.GetSubtasks()), units.Cores(t.GetCpuMillis()),
		cli.Number(t.GetGpus()), t.GetCommand(), t.GetError(),
	}
}

func moveCells(m *pb.Move) []string {
	return []string{
		instant(m.GetEndedAt()), m.GetId(), m.GetKeyspace(), strings.Join(m.GetPrograms(), " "), m.GetFrom(), m.GetTo(),
		fleet.Word(m.GetCause()),
		strconv.FormatBool(m.GetForced()), fleet.Word(m.GetState()), instant(m.GetStartedAt()), decimal(m.GetGapMs()),
		cli.Number(m.GetBytes()), m.GetTraceId(), m.GetWhy(), m.GetOutcome(),
	}
}
