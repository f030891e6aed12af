package pluginhost

import (
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxCommandBytes = 4 << 10

// Message is a task as it travels to a program.
func Message(t *plugin.Task, stage plugin.Stage) *pb.PluginTask {
	m := &pb.PluginTask{
		Id: t.ID, Number: t.Number, User: t.User, Account: t.Account, Keyspace: t.Keyspace, Name: t.Name, Kind: t.Kind,
		Labels: t.Labels, Priority: uint32(t.Priority), Cpu: t.CPU, Gpus: uint32(t.GPUs), MemoryGib: t.MemoryGiB,
		Ranks: uint32(t.Ranks), Time: durationpb.New(t.Time), Predicted: durationpb.New(t.Predicted), Width: t.Width,
		Submitted: timestamppb.New(t.Submitted), Since: timestamppb.New(t.Since), Started: t.Started,
		Stage: string(stage),
	}
	left := maxCommandBytes
	for _, word := range t.Command {
		m.Command = append(m.Command, strings.ToValidUTF8(word[:min(len(word), left)], ""))
		if left -= len(word) + 1; left <= 0 {
			break
		}
	}
	return m
}

func taskOf(m *pb.PluginTask) *plugin.Task {
	return &plugin.Task{
		Association: plugin.Association{User: m.GetUser(), Account: m.GetAccount()},
		ID:          m.GetId(), Number: m.GetNumber(), Keyspace: m.GetKeyspace(), Name: m.GetName(), Kind: m.GetKind(),
		Labels: m.GetLabels(), Command: m.GetCommand(), Priority: int(m.GetPriority()),
		CPU: m.GetCpu(), GPUs: int(m.GetGpus()), MemoryGiB: m.GetMemoryGib(), Ranks: int(m.GetRanks()),
		Time: m.GetTime().AsDuration(), Predicted: m.GetPredicted().AsDuration(), Width: m.GetWidth(),
		Submitted: m.GetSubmitted().AsTime(), Since: m.GetSince().AsTime(), Started: m.GetStarted(),
	}
}
