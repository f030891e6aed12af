package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/slurm/job"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The states that a job can be in. Whatever sublet does with a job meanwhile, it is pending or running until its end,
// since clients take any other state for that.
const (
	pending     = "PENDING"
	running     = "RUNNING"
	completed   = "COMPLETED"
	failed      = "FAILED"
	cancelled   = "CANCELLED"
	timeout     = "TIMEOUT"
	outOfMemory = "OUT_OF_MEMORY"
)

var shortStates = map[string]string{
	pending: "PD", running: "R", completed: "CD", failed: "F", cancelled: "CA", timeout: "TO", outOfMemory: "OOM",
}

// row is a job, an element of an array, or those of its elements that have never started.
type row struct {
	work *pb.WorkDetail
	job.Meta
	indexes fleet.Ranges
	state   string
	// node is "" until it has started, and reason is why it has not.
	node, reason string
	attempt      uint32
	result       *pb.Result
}

func (r row) ended() bool { return r.state != pending && r.state != running }

func (r row) needs() *pb.Needs { return r.work.GetRecipe().GetSpec().GetNeeds() }

func (r row) cpus() string { return fmt.Sprint(max(1, (r.needs().GetCpuMillis()+999)/1000)) }

func (r row) limit() time.Duration { return r.work.GetRecipe().GetTime().AsDuration() }

func stretches(indexes fleet.Ranges) string {
	var parts []string
	for pair := range slices.Chunk(indexes, 2) {
		parts = append(parts, pair.String())
	}
	return strings.Join(parts, ",")
}

// element is what follows the _ in its id, without brackets.
func (r row) element() string {
	if limit := r.work.GetTask().GetAtOnce(); limit > 0 && r.indexes.Len() > 1 {
		return fmt.Sprint(stretches(r.indexes), "%", limit)
	}
	return stretches(r.indexes)
}

func (r row) id() string {
	switch {
	case !r.Logs.Array:
		return fmt.Sprint(r.Logs.Job)
	case r.indexes.Len() == 1:
		return fmt.Sprint(r.Logs.Job, "_", r.element())
	}
	return fmt.Sprint(r.Logs.Job, "_[", r.element(), "]")
}

// rawID is the one that it finds in SLURM_JOB_ID.
func (r row) rawID() string {
	if r.indexes.Len() > 1 {
		return fmt.Sprint(r.Logs.Job)
	}
	return r.Logs.Path("%j", r.indexes[0], "")
}

// selection names it for the client.
func (r row) selection() string {
	if !r.Logs.Array {
		return r.work.GetName()
	}
	return r.work.GetName() + "/" + stretches(r.indexes)
}

// start and end are those of the whole array, since the fleet keeps none for its elements.
func (r row) start() *timestamppb.Timestamp {
	if r.node == "" {
		return nil
	}
	return r.work.GetTask().GetStartedAt()
}

func (r row) end() *timestamppb.Timestamp {
	if !r.ended() {
		return nil
	}
	return r.work.GetTask().GetEndedAt()
}

func (r row) elapsed() time.Duration {
	switch over := r.result.GetConsumed().GetOver(); {
	case over != nil:
		return over.AsDuration()
	case r.start() == nil:
		return 0
	case r.end() != nil:
		return r.end().AsTime().Sub(r.start().AsTime())
	}
	return max(time.Since(r.start().AsTime()), 0)
}

// exitCode has the job's own code, and then the signal that ended it.
func (r row) exitCode() string {
	switch r.state {
	case failed:
		return fmt.Sprint(max(r.result.GetExitCode(), 1), ":0")
	case outOfMemory:
		return "0:125"
	}
	return "0:0"
}

// filter keeps the rows that match each of its lists that is not empty.
type filter struct {
	jobs, names, states, users, nodes []string
}

// wanted is a job, and some of its elements or with none all.
type wanted struct {
	id      uint64
	indexes fleet.Ranges
}

// parseID reads N, N_INDEX, N_[RANGES] or an element's own id. A step after a dot is taken for its job.
func parseID(text string) (w wanted, err error) {
	whole, _, _ := strings.Cut(text, ".")
	number, element, isElement := strings.Cut(whole, "_")
	if w.id, err = strconv.ParseUint(number, 10, 64); err == nil && isElement && element != "*" {
		w.indexes, _, err = fleet.ParseArray(element)
	}
	if err != nil || w.id == 0 {
		return w, fmt.Errorf("%w %.80q; write one such as 12, 12_3 or 12_[1-5]", errNoJob, text)
	}
	if w.id >= returns.ElementIDs {
		w = wanted{w.id / returns.ElementIDs, fleet.One(uint32(w.id % returns.ElementIDs))}
	}
	return w, nil
}

var errNoJob = errors.New("Invalid job id specified") //nolint:staticcheck // Clients look for Slurm's words.

var idInList = regexp.MustCompile(`(?:[^,\[]|\[[^\]]*\]?)+`)

// jobsOption is job.List, but for the commas in brackets.
func (f *filter) jobsOption() job.Option {
	return job.Option{Names: "jobs j=", Set: func(list string) error {
		f.jobs = append(f.jobs, idInList.FindAllString(list, -1)...)
		return nil
	}}
}

func (f filter) keeps(r row) bool {
	has := func(list []string, values ...string) bool {
		return len(list) == 0 || slices.ContainsFunc(list, func(entry string) bool { return slices.Contains(values, entry) })
	}
	return has(f.names, r.Logs.JobName) && has(f.nodes, r.node) && has(f.users, r.Logs.User, loginName()) &&
		has(cli.Map(f.states, strings.ToUpper), r.state, shortStates[r.state], "ALL")
}

// loginName also stands for the user, since scripts write -u $USER.
func loginName() string { return cmp.Or(os.Getenv("USER"), os.Getenv("LOGNAME")) }

// rows lists the user's jobs by id. One that is named and unknown is left out.
func (s *session) rows(ctx context.Context, f filter, ended bool) (rows []row, err error) {
	jobs, err := s.find(ctx, f.jobs, ended)
	if err != nil {
		return nil, err
	}
	for _, id := range slices.Sorted(maps.Keys(jobs)) {
		more, err := s.describe(ctx, id, jobs[id])
		if err != nil && client.Code(err) != client.NotFound {
			return nil, err
		}
		rows = append(rows, slices.DeleteFunc(more, func(r row) bool { return !f.keeps(r) || r.ended() && !ended })...)
	}
	return rows, nil
}

var everyIndex = fleet.Span(0, math.MaxUint32)

// find returns the indexes that are asked for, by job.
func (s *session) find(ctx context.Context, ids []string, ended bool) (map[uint64]fleet.Ranges, error) {
	jobs := map[uint64]fleet.Ranges{}
	for _, text := range ids {
		w, err := parseID(text)
		if err != nil {
			return nil, err
		}
		if jobs[w.id] = jobs[w.id].With(w.indexes); w.indexes == nil {
			jobs[w.id] = everyIndex
		}
	}
	if len(ids) > 0 {
		return jobs, nil
	}
	all, err := s.Work(ctx, client.WorkOptions{All: ended})
	for _, work := range all {
		if work.GetKeyspace() == s.Keyspace() {
			jobs[job.ID(work.GetName())] = everyIndex
		}
	}
	for _, order := range s.spool.All() {
		if order.Keyspace == s.Keyspace() {
			jobs[job.ID(order.Name)] = everyIndex
		}
	}
	delete(jobs, 0)
	return jobs, err
}

func (s *session) describe(ctx context.Context, id uint64, only fleet.Ranges) (rows []row, err error) {
	work, err := s.Show(ctx, job.TaskName(id))
	if err != nil || work.GetTask().GetType() != fleet.SlurmType {
		return nil, err
	}
	results, subtasks := work.GetResults(), work.GetTask().GetSubtasks()
	if fleet.Total(subtasks) > fleet.NarrowStep {
		if results, err = s.Results(ctx, work.GetName()); err != nil {
			return nil, err
		}
	}
	back := everyIndex
	if order := s.spool.Get(s.Keyspace(), work.GetName()); order != nil {
		if back = order.Back; order.Trouble != "" {
			s.note("%s", order.Trouble)
		}
	}
	return rowsOf(work, results, only, back), nil
}

// rowsOf has a subtask that has ended read as running until its files are back.
func rowsOf(work *pb.WorkDetail, results []*pb.Result, only, back fleet.Ranges) (rows []row) {
	t, base := work.GetTask(), row{work: work, Meta: job.MetaOf(work), reason: "None"}
	resultOf, placementOf := map[uint32]*pb.Result{}, map[uint32]*pb.PlacementView{}
	for _, r := range results {
		resultOf[r.GetIndex()] = r
	}
	for _, p := range work.GetPlacements() {
		placementOf[p.GetIndex()] = p
	}
	waiting := fleet.In(t.GetSubtasks(), fleet.SubPending).With(t.GetSubtasks().GetPaused())
	for index := range fleet.Indexes(t.GetSubtasks()).Without(waiting).Within(only).All() {
		r, p, state := base, placementOf[index], fleet.StateOf(t.GetSubtasks(), index)
		r.indexes, r.state, r.result = fleet.One(index), running, resultOf[index]
		r.node, r.attempt = cmp.Or(p.GetMember(), r.result.GetMember()), max(p.GetAttempt(), r.result.GetAttempt())
		unstarted := state == fleet.SubCanceled && r.node == ""
		if state != fleet.SubRunning && (back.Has(index) || unstarted) {
			r.state = endOf(state, r.result)
		} else {
			r.result = nil
		}
		rows = append(rows, r)
	}
	if base.indexes, base.state, base.reason = waiting.Within(only), pending, reasonOf(work); len(base.indexes) > 0 {
		rows = append(rows, base)
	}
	return rows
}

func endOf(state pb.SubtaskState, result *pb.Result) string {
	switch detail := result.GetDetail(); {
	case state == fleet.SubSucceed:
		return completed
	case state == fleet.SubCanceled:
		return cancelled
	case strings.HasPrefix(detail, "ran out of its time"):
		return timeout
	case strings.HasPrefix(detail, "was killed") && strings.Contains(detail, "of memory"):
		return outOfMemory
	}
	return failed
}

func reasonOf(work *pb.WorkDetail) string {
	switch t := work.GetTask(); {
	case len(t.GetSubtasks().GetPaused()) > 0:
		return "JobHeldUser"
	case len(t.GetAfter()) > 0:
		return "Dependency"
	case t.GetBegin() != nil:
		return "BeginTime"
	case t.GetHeld():
		return "None"
	case t.GetAtOnce() > 0 && work.GetSummary().GetRunning() >= t.GetAtOnce():
		return "JobArrayTaskLimit"
	case work.GetSummary().GetQueueStage() == "priority":
		return "Priority"
	}
	return "Resources"
}

// apart gives each element a row of its own.
func apart(rows []row) (single []row) {
	for _, r := range rows {
		for index := range r.indexes.All() {
			one := r
			one.indexes = fleet.One(index)
			single = append(single, one)
		}
	}
	return single
}
