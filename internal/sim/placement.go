package sim

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const lastArrival = 130

// PlacementResult gives the GPUs that were allocated, in percent, once that much had been asked for.
type PlacementResult struct {
	AllocatedAt100 float64 `json:"allocated_at_100"`
	AllocatedAt130 float64 `json:"allocated_at_130"`
	Placed         int     `json:"placed"`
	Dropped        int     `json:"dropped"`
}

// arrivals shuffles the pods, and adds or drops random ones until they ask for this much.
func arrivals(pods []*pb.Needs, limit float64, random *rand.Rand) ([]*pb.Needs, error) {
	list, total := slices.Clone(pods), 0.0
	random.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	for i, pod := range list {
		if total += gpuDemand(pod); total >= limit {
			return list[:i+1], nil
		}
	}
	for total < limit && len(list) < maxPods {
		pod := pods[random.IntN(len(pods))]
		list, total = append(list, pod), total+gpuDemand(pod)
	}
	if total < limit {
		return nil, fmt.Errorf("filling these nodes would take more than %d of these pods; use fewer nodes", maxPods)
	}
	return list, nil
}

// Cluster is a document and its planner, with nothing around them.
type Cluster struct {
	view    sched.View
	planner *sched.Planner
}

// NewCluster makes a member of each node. Ties go to the earlier one.
func NewCluster(nodes []*pb.Facts, strategy string) (*Cluster, error) {
	view := sched.View{Doc: fleet.New(&pb.Head{})}
	for i, facts := range nodes {
		view.Doc.Members.Put(&pb.Member{Name: fmt.Sprintf("n%06d", i), State: pb.MemberState_MEMBER_STATE_UP, Facts: facts})
	}
	return &Cluster{view, sched.NewPlanner(view)}, view.Doc.Set(map[string]string{"strategy": strategy, "reserve": "0"})
}

// Submit places as many of some like subtasks as fit, and returns how many did.
func (c *Cluster) Submit(needs *pb.Needs, count int) (placed int) {
	doc := c.view.Doc
	name := fmt.Sprint("t", doc.Tasks.Len())
	doc.Specs.Put(&pb.Spec{Id: name, User: simUser, Needs: needs})
	doc.Tasks.Put(&pb.Task{Key: name, State: fleet.Running, Work: &pb.Program{Name: name, User: simUser, Spec: name}})
	c.planner.Observe(needs, count)
	for choice := range c.planner.Place(c.view.Demand(fleet.Unit{{Program: name, Spec: name}}), nil) {
		if choice.Member == "" {
			break
		}
		doc.Placements.Put(&pb.Placement{
			Program: name, Index: uint32(placed), Spec: name, Member: choice.Member, Gpus: choice.GPUs,
		})
		if placed++; placed == count {
			break
		}
	}
	return placed
}

// Placement replays a trace once. Nothing leaves, and a pod that does not fit is dropped.
func Placement(
	ctx context.Context, trace PlacementTrace, strategy string, seed uint64,
) (result PlacementResult, err error) {
	random, nodes, capacity := stream(seed, 0), slices.Clone(trace.Nodes), 0.0
	for _, node := range nodes {
		capacity += float64(len(node.GetGpus()) * cardBytes)
	}
	pods, err := arrivals(trace.Pods, capacity*lastArrival/100, random)
	if err != nil {
		return result, err
	}
	random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	cluster, err := NewCluster(nodes, strategy)
	if err != nil {
		return result, err
	}
	var arrived, allocated float64
	columns := [...]column{{at: 100}, {at: lastArrival}}
	for _, pod := range pods {
		if ctx.Err() != nil {
			return result, ctx.Err()
		}
		if arrived += gpuDemand(pod); cluster.Submit(pod, 1) == 1 {
			allocated, result.Placed = allocated+gpuDemand(pod), result.Placed+1
		}
		for i := range columns {
			columns[i].note(100*arrived/capacity, 100*allocated/capacity)
		}
	}
	result.AllocatedAt100, result.AllocatedAt130, result.Dropped =
		columns[0].mean(), columns[1].mean(), len(pods)-result.Placed
	return result, nil
}

// column is the mean allocation over the pods whose arrival rounds to a percentage.
// In a small cluster none may, and the next one counts.
type column struct{ at, sum, count float64 }

func (c *column) note(arrived, allocated float64) {
	if at := math.Round(arrived); at == c.at || at > c.at && c.count == 0 {
		c.sum, c.count = c.sum+allocated, c.count+1
	}
}

func (c *column) mean() float64 { return math.Round(1000*c.sum/c.count) / 1000 }
