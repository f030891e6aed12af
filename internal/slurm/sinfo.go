package slurm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/slurm/job"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// nodes are members that look alike in all of a format's columns.
type nodes []*pb.MemberView

// nodeState returns the short and the long name. A member that its owner is using counts as taken.
func nodeState(m *pb.MemberView) (short, long string) {
	switch facts := m.GetFacts(); {
	case m.GetState() != pb.MemberState_MEMBER_STATE_UP:
		return "down", "down"
	case m.GetCordoned() || m.GetDraining() || facts.GetWithheld() != "" || facts.GetFault() != "":
		return "drain", "drained"
	case m.GetBusy() || m.GetBooked().GetCpuMillis() >= facts.GetCores()*1000:
		return "alloc", "allocated"
	case m.GetGuests() > 0:
		return "mix", "mixed"
	}
	return "idle", "idle"
}

// cpuStates counts the cores that are allocated, idle, of other states, and all.
func (n nodes) cpuStates() string {
	var booked, other, total uint32
	for _, m := range n {
		cores := m.GetFacts().GetCores()
		total += cores
		switch state, _ := nodeState(m); state {
		case "down", "drain":
			other += cores
		case "alloc":
			booked += cores
		default:
			booked += (m.GetBooked().GetCpuMillis() + 999) / 1000
		}
	}
	return fmt.Sprintf("%d/%d/%d/%d", booked, total-booked-other, other, total)
}

var nodeFields = map[string]field[nodes]{
	"P": {"PARTITION", constant[nodes](job.Partition + "*")}, "R": {"PARTITION", constant[nodes](job.Partition)},
	"a": {"AVAIL", constant[nodes]("up")}, "l": {"TIMELIMIT", constant[nodes]("infinite")},
	"D": {"NODES", func(n nodes) string { return fmt.Sprint(len(n)) }},
	"N": {"NODELIST", func(n nodes) string { return strings.Join(cli.Map(n, (*pb.MemberView).GetName), ",") }},
	"n": {"HOSTNAMES", func(n nodes) string { return n[0].GetName() }},
	"t": {"STATE", func(n nodes) string { short, _ := nodeState(n[0]); return short }},
	"T": {"STATE", func(n nodes) string { _, long := nodeState(n[0]); return long }},
	"c": {"CPUS", func(n nodes) string { return fmt.Sprint(n[0].GetFacts().GetCores()) }},
	"C": {"CPUS(A/I/O/T)", nodes.cpuStates},
	"m": {"MEMORY", func(n nodes) string { return fmt.Sprint(n[0].GetFacts().GetMemoryBytes() / units.MiB) }},
	"G": {"GRES", func(n nodes) string {
		gpus := len(n[0].GetFacts().GetGpus())
		return map[bool]string{true: fmt.Sprint("gpu:", gpus), false: "(null)"}[gpus > 0]
	}},
}

func sinfo(ctx context.Context, s *session, args []string) error {
	var names, states []string
	var format string
	var noHeader, eachNode bool
	err := s.parseAll([]job.Option{
		job.Parsed("nodes n", &names, job.Hostnames), job.List("states t", &states), job.Text("format o", &format),
		job.Flag("noheader h", &noHeader), job.Flag("Node N", &eachNode), job.Harmless("all a"), job.Harmless("partition p="),
	}, args)
	if err != nil {
		return err
	}
	members, err := s.Members(ctx, client.MemberOptions{Names: names})
	if err != nil {
		return err
	}
	width := len("NODELIST")
	members = slices.DeleteFunc(members, func(m *pb.MemberView) bool {
		short, long := nodeState(m)
		width = max(width, len(m.GetName()))
		named := func(state string) bool { return strings.EqualFold(state, short) || strings.EqualFold(state, long) }
		return m.GetRemoved() || len(states) > 0 && !slices.ContainsFunc(states, named)
	})
	if eachNode {
		format = cmp.Or(format, fmt.Sprintf("%%%dN %%.6D %%.9P %%6t", width))
	}
	format = cmp.Or(format, "%9P %.5a %.10l %.6D %.6t %N")
	return tabulate(s, format, nodeFields, group(members, format, eachNode), noHeader)
}

func group(members []*pb.MemberView, format string, eachNode bool) (groups []nodes) {
	place := map[string]int{}
	for _, m := range members {
		key := specifier.ReplaceAllStringFunc(format, func(match string) string {
			letter := match[len(match)-1:]
			if column, known := nodeFields[letter]; known && letter != "N" && letter != "C" {
				return column.value(nodes{m})
			}
			return ""
		})
		if _, seen := place[key]; !seen || eachNode {
			place[key], groups = len(groups), append(groups, nil)
		}
		groups[place[key]] = append(groups[place[key]], m)
	}
	return groups
}
