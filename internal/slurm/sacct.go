package slurm

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/slurm/job"
	"github.com/sublet/sublet/internal/units"
)

// column is one of sacct's. A negative width sets it to the left.
type column struct {
	title string
	width int
	value func(row) string
}

var columns = []column{
	{"JobID", -12, row.id},
	{"JobIDRaw", -12, row.rawID},
	{"JobName", 10, queueFields["j"].value},
	{"Partition", 10, queueFields["P"].value},
	{"Account", 10, func(r row) string { return r.work.GetProgram().GetAccount() }},
	{"User", 9, queueFields["u"].value},
	{"AllocCPUS", 10, row.cpus},
	{"NCPUS", 10, row.cpus},
	{"ReqCPUS", 8, row.cpus},
	{"NNodes", 8, constant[row]("1")},
	{"State", 10, queueFields["T"].value},
	{"ExitCode", 8, row.exitCode},
	{"NodeList", 15, func(r row) string { return cmp.Or(r.node, "None assigned") }},
	{"Elapsed", 10, func(r row) string { return longTime(r.elapsed()) }},
	{"ElapsedRaw", 10, func(r row) string { return fmt.Sprint(int64(r.elapsed().Seconds())) }},
	{"Timelimit", 10, func(r row) string { return limitText(r.limit(), longTime) }},
	{"Submit", 19, queueFields["V"].value},
	{"Start", 19, func(r row) string { return date(r.start(), "Unknown") }},
	{"End", 19, func(r row) string { return date(r.end(), "Unknown") }},
	{"ReqMem", 10, queueFields["m"].value},
	{"MaxRSS", 10, func(r row) string {
		peak := r.result.GetConsumed().GetPeakMemoryBytes()
		return map[bool]string{true: fmt.Sprint(peak/units.KiB, "K")}[peak > 0]
	}},
	{"Reason", 22, queueFields["r"].value},
	{"WorkDir", 20, queueFields["Z"].value},
}

// ofStep is for the line that Slurm adds for a job's script.
func (c column) ofStep(r row) string {
	switch c.title {
	case "JobID", "JobIDRaw":
		return c.value(r) + ".batch"
	case "JobName":
		return "batch"
	case "Partition", "User", "Timelimit", "ReqMem", "Reason", "WorkDir":
		return ""
	}
	return c.value(r)
}

// findColumn reads NAME or NAME%WIDTH, where the beginning of a name will do.
func findColumn(text string) (c column, err error) {
	name, width, sized := strings.Cut(strings.ToLower(text), "%")
	i := slices.IndexFunc(columns, func(c column) bool { return strings.HasPrefix(strings.ToLower(c.title), name) })
	if i < 0 {
		titles := cli.Map(columns, func(c column) string { return c.title })
		return c, fmt.Errorf("the field %.40q is not supported; these are: %s", text, strings.Join(titles, ", "))
	}
	if c = columns[i]; sized {
		n, err := strconv.ParseInt(width, 10, 11)
		if c.width = int(n); err != nil || n == 0 {
			return c, fmt.Errorf("%.40q has no width after its %%; write one such as JobName%%30", text)
		}
	}
	return c, nil
}

func parseDate(text string) (time.Time, error) {
	if at, ok := job.FromNow(text); ok {
		return at, nil
	}
	if text == "today" || text == "midnight" {
		text = time.Now().Format(time.DateOnly)
	}
	for _, layout := range []string{dateLayout, "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, text, time.Local); err == nil {
			return at, nil
		}
	}
	return time.Time{}, fmt.Errorf("%.40q is not a time; write one such as 2030-01-31, 2030-01-31T19:00 or now-2days",
		text)
}

// account is how sacct is to print.
type account struct {
	fields                               []string
	brief, noHeader, noSteps, bars, ends bool
}

func sacct(ctx context.Context, s *session, args []string) error {
	var f filter
	var a account
	var from, to time.Time
	err := s.parseAll([]job.Option{
		f.jobsOption(), job.List("name", &f.names), job.List("state s", &f.states), job.List("user u", &f.users),
		job.Parsed("nodelist N", &f.nodes, job.Hostnames), job.Parsed("starttime S", &from, parseDate),
		job.Parsed("endtime E", &to, parseDate), job.List("format o", &a.fields), job.List("fields", &a.fields),
		job.Flag("brief b", &a.brief), job.Flag("noheader n", &a.noHeader), job.Flag("allocations X", &a.noSteps),
		job.Flag("parsable p", &a.ends), job.Flag("parsable2 P", &a.bars),
		job.Harmless("allusers a"), job.Harmless("partition r="), job.Harmless("clusters M="),
	}, args)
	if err != nil {
		return err
	}
	if from.IsZero() && len(f.jobs) == 0 {
		from, _ = parseDate("today") // It is one.
	}
	rows, err := s.rows(ctx, f, true)
	if err != nil {
		return err
	}
	lines, err := a.lines(slices.DeleteFunc(rows, func(r row) bool {
		return r.end() != nil && r.end().AsTime().Before(from) ||
			!to.IsZero() && r.work.GetProgram().GetCreatedAt().AsTime().Truncate(time.Second).After(to)
	}))
	return cmp.Or(err, s.print(lines...))
}

func (a account) lines(rows []row) (lines []string, err error) {
	if a.brief {
		a.fields = append([]string{"JobID", "State", "ExitCode"}, a.fields...)
	} else if len(a.fields) == 0 {
		a.fields = strings.Split(cmp.Or(os.Getenv("SACCT_FORMAT"),
			"JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"), ",")
	}
	chosen := make([]column, len(a.fields))
	for i, name := range a.fields {
		if chosen[i], err = findColumn(name); err != nil {
			return nil, err
		}
	}
	add := func(text func(column) string) { lines = append(lines, a.line(chosen, text)) }
	if !a.noHeader {
		if add(func(c column) string { return c.title }); !a.bars && !a.ends {
			add(func(c column) string { return strings.Repeat("-", max(c.width, -c.width)) })
		}
	}
	for _, r := range rows {
		if add(func(c column) string { return c.value(r) }); !a.noSteps && r.node != "" {
			add(func(c column) string { return c.ofStep(r) })
		}
	}
	return lines, nil
}

func (a account) line(chosen []column, text func(column) string) string {
	if a.bars {
		return strings.Join(cli.Map(chosen, text), "|")
	} else if a.ends {
		return strings.Join(cli.Map(chosen, text), "|") + "|"
	}
	return strings.Join(cli.Map(chosen, func(c column) string {
		cell, width := text(c), max(c.width, -c.width)
		if utf8.RuneCountInString(cell) > width {
			cell = fmt.Sprintf("%.*s+", width-1, cell)
		}
		return fit(cell, width, c.width > 0) + " "
	}), "")
}
