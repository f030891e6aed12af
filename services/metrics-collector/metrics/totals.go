package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	historyUp   = describe("history_up", "Whether the collector has read all samples and events, and can store them.")
	samplesRead = describe("samples_total", "Members' samples that have been counted.")
	missed      = describe("missed_messages_total",
		"Messages that a stream dropped before the collector had read them.", "stream")

	coreCapacity = describe("fleet_cpu_capacity_seconds_total", "Core time that members have offered.")
	coreUse      = describe("fleet_cpu_seconds_total",
		"Core time that was used. The guests' is what lending gained.", "by")
	gpuCapacity = describe("fleet_gpu_capacity_seconds_total", "GPU time that members have offered.")
	gpuUse      = describe("fleet_gpu_seconds_total", "GPU time that was used. The guests' is what lending gained.", "by")

	movesEnded = describe("moves_total", "Moves that have ended.", "cause", "result")
	movedBytes = describe("move_sent_bytes_total", "What moves have sent.")
	moveGaps   = describe("move_gap_seconds", "How long a moved guest stood still.")
	moveTimes  = describe("move_duration_seconds", "From a move's start to its verdict.")
	handbacks  = describe("handback_seconds",
		"From when an agent knew that its owner wanted something back until a guest was off it.", "outcome")
	tasksEnded = describe("tasks_finished_total", "Tasks and CI runners that have ended.", "kind", "result")
	takeovers  = describe("leader_takeovers_total", "Elections after the fleet's first, restarts included.")
)

// words lists an enumeration.
// Every series exists from the start, since Prometheus sees no increase in one's first value.
func words(enum protoreflect.Enum) (all []string) {
	values := enum.Descriptor().Values()
	for i := 1; i < values.Len(); i++ {
		all = append(all, fleet.WordOf(enum.Descriptor(), values.Get(i).Number()))
	}
	return all
}

func (s sink) totals(t *pb.Totals) {
	s.counter(samplesRead, float64(t.GetSamples()))
	s.counter(missed, float64(t.GetMissedSamples()), "samples")
	s.counter(missed, float64(t.GetMissedEvents()), "events")
	s.hours(coreCapacity, coreUse, t.GetGained().GetCoreHours())
	s.hours(gpuCapacity, gpuUse, t.GetGained().GetGpuHours())
	s.pairs(movesEnded, t.GetMoves(), words(pb.MoveCause(0)), []string{"done", "reverted"})
	s.pairs(tasksEnded, t.GetTasks(), []string{"task", "runner"}, []string{"ok", "error", "cancelled"})
	s.counter(movedBytes, float64(t.GetMovedBytes()))
	s.counter(takeovers, float64(t.GetTakeovers()))
	s.histogram(moveGaps, t.GetGaps())
	s.histogram(moveTimes, t.GetMoveTimes())
	for outcome, h := range t.GetHandbacks() {
		s.histogram(handbacks, h, outcome)
	}
}

func (s sink) hours(capacity, use *prometheus.Desc, h *pb.Hours) {
	s.counter(capacity, h.GetCapacity()*time.Hour.Seconds())
	s.counter(use, h.GetOwner()*time.Hour.Seconds(), byOwner)
	s.counter(use, h.GetGuests()*time.Hour.Seconds(), byGuests)
}

func (s sink) pairs(desc *prometheus.Desc, counts map[string]uint64, firsts, seconds []string) {
	for _, first := range firsts {
		for _, second := range seconds {
			s.counter(desc, float64(counts[first+"/"+second]), first, second)
		}
	}
}
