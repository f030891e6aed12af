package metrics

import (
	"context"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	leaderUp       = describe("leader_up", "Whether a leader answered.")
	epoch          = describe("leader_epoch", "The epoch that it leads.")
	commits        = describe("leader_commit_seconds", "How long commits took in this epoch.")
	memberCounts   = describe("members", "Members, by the first reason why they take no new work.", "state")
	placements     = describe("placements", "Replicas, subtasks and runners.", "state")
	movesRunning   = describe("moves_running", "Moves under way.")
	queuedTasks    = describe("queue_tasks", "Tasks of which something waits.", "stage")
	queuedSubtasks = describe("queue_subtasks", "Subtasks that wait in the stage sched.")
	longestWait    = describe("queue_longest_wait_seconds",
		"The longest that a task in the stage sched has gone without a start.")
	waits = describe("queue_wait_seconds",
		"From submission to first start, of the tasks that started in this epoch.")
)

func askLeader(ctx context.Context, nc *nats.Conn) *pb.Vitals {
	vitals := &pb.Vitals{}
	if bus.Request(ctx, nc, bus.API(fleet.Metrics, bus.Vitals), &emptypb.Empty{}, vitals) != nil {
		return nil
	}
	return vitals
}

func (s sink) vitals(v *pb.Vitals) {
	s.gauge(epoch, float64(v.GetEpoch()))
	s.histogram(commits, v.GetCommits())
	s.counts(memberCounts, v.GetMembers(), "up", "busy", "withheld", "cordoned", "faulty", "down")
	s.counts(placements, v.GetPlacements(), words(pb.PlacementState(0))...)
	s.counts(queuedTasks, v.GetQueuedTasks(), "depend", "priority", "sched")
	s.gauge(movesRunning, float64(v.GetMovesRunning()))
	s.gauge(queuedSubtasks, float64(v.GetQueuedSubtasks()))
	s.gauge(longestWait, v.GetLongestWait().AsDuration().Seconds())
	s.histogram(waits, v.GetWaits())
}

func (s sink) counts(desc *prometheus.Desc, counts map[string]uint32, labels ...string) {
	for _, label := range labels {
		s.gauge(desc, float64(counts[label]), label)
	}
}
