package work

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/trials"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func resultsCommand() *cobra.Command {
	var asCSV bool
	var step, by string
	cmd := cli.WorkCommand("results NAME", "List a sweep's trials, with their values and metrics",
		func(ctx context.Context, s *cli.Session) error {
			if asCSV && s.JSON {
				return cli.Usage("--csv and --json are two formats; choose one")
			}
			found, err := s.Trials(ctx, s.Args[0], step)
			if err != nil {
				return err
			}
			table := trials.New(found)
			if err := table.Sort(by); err != nil {
				return cli.Usage("--sort: %v", err)
			}
			warnOfMetrics(s, found.Rows)
			switch {
			case asCSV:
				return table.WriteCSV(s.Stdout)
			case s.JSON:
				return s.Result(trialsJSON(found, table), nil)
			}
			return s.Result(nil, func(out *cli.Page) { showTrials(out, table) })
		})
	cmd.Long = cmd.Short + ".\n\nA trial's metrics are the keys of the metrics.json that it wrote in its directory. " +
		"NAME/3-7 lists some."
	cmd.Example = "  sublet results sweep --sort loss\n  sublet results sweep --csv > sweep.csv"
	cmd.Flags().BoolVar(&asCSV, "csv", false, "print CSV")
	cmd.Flags().StringVar(&by, "sort", "index", "the `COLUMN` to sort by; with - before it, the highest comes first")
	cmd.Flags().StringVar(&step, "step", "", "the `STEP` to list (default: the last that has several subtasks)")
	return cmd
}

func showTrials(out *cli.Page, table *trials.Table) {
	// Users' keys keep their case, so that they can be typed after --sort.
	rows := [][]string{slices.Clone(table.Columns)}
	rows[0][slices.Index(rows[0], trials.TimeColumn)] = "time"
	for _, row := range table.Rows {
		rows = append(rows, cli.Map(row, func(cell trials.Cell) string { return cell.Shown }))
	}
	out.Table("", rows...)
}

func warnOfMetrics(s *cli.Session, rows []client.Trial) {
	troubled := slices.DeleteFunc(slices.Clone(rows), func(row client.Trial) bool {
		return row.Result.GetMetrics().GetProblem() == ""
	})
	if len(troubled) > 0 {
		s.Remark("sublet: warning: the %s of %s is not shown whole; that of index %d %s", definition.MetricsFile,
			units.Count(len(troubled), "trial"), troubled[0].Index, troubled[0].Result.GetMetrics().GetProblem())
	}
}

// trialsJSON keeps the order of the table.
func trialsJSON(found *client.Trials, table *trials.Table) []cli.Object {
	byIndex := map[string]client.Trial{}
	for _, trial := range found.Rows {
		byIndex[cli.Number(trial.Index)] = trial
	}
	return cli.Map(table.Rows, func(row []trials.Cell) cli.Object {
		trial, values, metrics := byIndex[row[0].Text], cli.Object{}, cli.Object{}
		for i, key := range found.Keys {
			values = append(values, [2]any{key, trial.Values[i]})
		}
		for _, m := range trial.Result.GetMetrics().GetValues() {
			metrics = append(metrics, [2]any{m.GetKey(), json.RawMessage(m.GetJson())})
		}
		used := trial.Result.GetConsumed()
		return cli.Object{
			{"index", trial.Index}, {"values", values}, {"state", fleet.Word(trial.State)}, {"member", trial.Member},
			{"run_ms", used.GetOver().AsDuration().Milliseconds()}, {"metrics", metrics},
			{"exit_code", trial.Result.GetExitCode()}, {"peak_memory_bytes", used.GetPeakMemoryBytes()},
			{"cpu_seconds", used.GetCpuSeconds()}, {"gpu_seconds", used.GetGpuSeconds()},
		}
	})
}

// TellConsumed says what each step of a task has used, beside what it asked for.
func TellConsumed(ctx context.Context, s *cli.Session, name string) {
	if s.Quiet {
		return
	}
	// The task's end stands, whatever becomes of this look at it.
	work, _ := s.Show(ctx, name)
	results := work.GetResults()
	if work != nil && !work.GetSummary().GetSingle() {
		results, _ = s.Results(ctx, name)
	}
	steps := work.GetRecipe().GetSteps()
	for _, step := range steps {
		who, own := name, results
		if len(steps) > 1 {
			who += ", step " + step.GetName() + ","
			own = slices.DeleteFunc(slices.Clone(results), func(r *pb.Result) bool { return r.GetStep() != step.GetName() })
		}
		if text := words.Consumed(own, cmp.Or(step.GetNeeds(), work.GetRecipe().GetSpec().GetNeeds())); text != "" {
			s.Tell("%s used: %s", who, text)
		}
	}
}
