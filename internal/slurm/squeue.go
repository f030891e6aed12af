package slurm

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/slurm/job"
)

const (
	queueFormat     = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
	longQueueFormat = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
)

var queueFields = map[string]field[row]{
	"i": {"JOBID", row.id}, "A": {"JOBID", row.rawID}, "P": {"PARTITION", constant[row](job.Partition)},
	"F": {"ARRAY_JOB_ID", func(r row) string { return fmt.Sprint(r.Logs.Job) }},
	"K": {"ARRAY_TASK_ID", func(r row) string { return map[bool]string{true: r.element(), false: "N/A"}[r.Logs.Array] }},
	"j": {"NAME", func(r row) string { return r.Logs.JobName }},
	"u": {"USER", func(r row) string { return r.Logs.User }},
	"a": {"ACCOUNT", func(r row) string { return cmp.Or(r.work.GetProgram().GetAccount(), "(null)") }},
	"t": {"ST", func(r row) string { return shortStates[r.state] }},
	"T": {"STATE", func(r row) string { return r.state }},
	"M": {"TIME", func(r row) string { return shortTime(r.elapsed()) }},
	"l": {"TIME_LIMIT", func(r row) string { return limitText(r.limit(), shortTime) }},
	"L": {"TIME_LEFT", func(r row) string {
		return limitText(r.limit(), func(limit time.Duration) string { return shortTime(max(limit-r.elapsed(), 0)) })
	}},
	"V": {"SUBMIT_TIME", func(r row) string { return date(r.work.GetProgram().GetCreatedAt(), "N/A") }},
	"S": {"START_TIME", func(r row) string { return date(r.start(), "N/A") }},
	"e": {"END_TIME", func(r row) string { return date(r.end(), "N/A") }},
	"D": {"NODES", constant[row]("1")}, "C": {"CPUS", row.cpus}, "q": {"QOS", constant[row]("normal")},
	"m": {"MIN_MEMORY", func(r row) string { return memory(r.needs().GetMemoryBytes()) }},
	"b": {"TRES_PER_NODE", func(r row) string {
		return map[bool]string{true: fmt.Sprint("gres:gpu:", r.needs().GetGpus()), false: "N/A"}[r.needs().GetGpus() > 0]
	}},
	"N": {"NODELIST", func(r row) string { return r.node }},
	"r": {"REASON", func(r row) string { return r.reason }},
	"R": {"NODELIST(REASON)", func(r row) string { return cmp.Or(r.node, "("+r.reason+")") }},
	"Z": {"WORK_DIR", func(r row) string { return r.WorkDir }},
	"o": {"COMMAND", func(r row) string { return r.Command }},
}

// listedFor is how long squeue can still be asked for a job that has ended.
const listedFor = 5 * time.Minute

func squeue(ctx context.Context, s *session, args []string) error {
	var f filter
	var format string
	var order []string
	var noHeader, long, eachElement bool
	err := s.parseAll([]job.Option{
		f.jobsOption(), job.List("name n", &f.names), job.List("states t", &f.states), job.List("user u", &f.users),
		job.Parsed("nodelist w", &f.nodes, job.Hostnames), job.Text("format o", &format), job.List("sort S", &order),
		job.Flag("noheader h", &noHeader), job.Flag("long l", &long), job.Flag("array r", &eachElement),
		job.Harmless("me"), job.Harmless("all a"), job.Harmless("partition p="), job.Harmless("account A="),
	}, args)
	if err != nil {
		return err
	}
	rows, err := s.rows(ctx, f, len(f.states) > 0)
	if err == nil && len(rows) == 0 && len(f.jobs) == 1 {
		_, err = s.named(ctx, f.jobs[0])
	}
	if err != nil {
		return err
	}
	rows = slices.DeleteFunc(rows, func(r row) bool { return r.end() != nil && time.Since(r.end().AsTime()) > listedFor })
	if eachElement {
		rows = apart(rows)
	}
	if err := sortRows(rows, append(order, "t")); err != nil {
		return err
	}
	if long {
		format = cmp.Or(format, longQueueFormat)
	}
	if long && !noHeader {
		err = s.print(time.Now().Format("Mon Jan 02 15:04:05 2006"))
	}
	return cmp.Or(err, tabulate(s, cmp.Or(format, os.Getenv("SQUEUE_FORMAT"), queueFormat), queueFields, rows, noHeader))
}

// named returns the rows of one id, which must be known.
func (s *session) named(ctx context.Context, id string) ([]row, error) {
	rows, err := s.rows(ctx, filter{jobs: []string{id}}, true)
	if err == nil && len(rows) == 0 {
		err = fmt.Errorf("%w: you have no job %s; sacct lists them", errNoJob, id)
	}
	return rows, err
}

// sortRows sorts by the letters of a format, each with a - before it to turn it round.
func sortRows(rows []row, keys []string) error {
	for _, key := range slices.Backward(keys) {
		letter := strings.TrimLeft(key, "+-")
		column, known := queueFields[letter]
		if !known {
			return fmt.Errorf("--sort: %.20q is not the letter of a format", key)
		}
		sign := map[bool]int{true: -1, false: 1}[key[0] == '-']
		slices.SortStableFunc(rows, func(a, b row) int {
			switch letter {
			case "i", "A", "F":
				return sign * cmp.Or(cmp.Compare(a.Logs.Job, b.Logs.Job), slices.Compare(a.indexes, b.indexes))
			case "M":
				return sign * cmp.Compare(a.elapsed(), b.elapsed())
			case "l":
				return sign * cmp.Compare(a.limit(), b.limit())
			}
			return sign * strings.Compare(column.value(a), column.value(b))
		})
	}
	return nil
}
