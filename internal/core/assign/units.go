package assign

import (
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// nameUnits gives one name to the replicas on a member that colocate_with and feeds link, so that they share a network.
// It is that of the one which the others depend on, so a guest that is running keeps it when a companion is added.
func (s *Assigner) nameUnits(orders []*pb.Order) {
	replica := func(order *pb.Order, name string) string {
		return fmt.Sprint(fleet.Qualify(order.GetKeyspace(), name), "/", order.GetIndex())
	}
	leadsTo := map[string]string{}
	end := func(name string) string {
		for leadsTo[name] != "" {
			name = leadsTo[name]
		}
		return name
	}
	for _, order := range orders {
		if order.GetSubtask() {
			continue
		}
		program := s.Doc.Programs.Get(fleet.Qualify(order.GetKeyspace(), order.GetName()))
		for _, linked := range append([]string{program.GetColocateWith()}, program.GetFeeds()...) {
			if linked == "" {
				continue
			}
			if from, to := end(replica(order, order.GetName())), end(replica(order, linked)); from != to {
				leadsTo[from] = to
			}
		}
	}
	for _, order := range orders {
		if !order.GetSubtask() {
			order.Unit = end(replica(order, order.GetName()))
		}
	}
}

// attachFollowers puts the subtasks of colocated tasks in their anchor's network, and has them stop before it does.
func (s *Assigner) attachFollowers(orders []*pb.Order) {
	anchors := map[string]*pb.Order{}
	for _, order := range orders {
		if order.GetSubtask() {
			continue
		}
		for _, t := range s.Doc.FollowingTasks(fleet.Qualify(order.GetKeyspace(), order.GetName())) {
			if other := anchors[fleet.TaskID(t)]; other == nil || order.GetIndex() < other.GetIndex() {
				anchors[fleet.TaskID(t)] = order
			}
		}
	}
	if len(anchors) == 0 {
		return
	}
	for _, order := range orders {
		anchor := anchors[fleet.Qualify(order.GetKeyspace(), order.GetName())]
		if anchor == nil {
			continue
		}
		if order.Unit = anchor.GetUnit(); anchor.GetGoal() == pb.Goal_GOAL_STOP && order.GetGoal() == pb.Goal_GOAL_STOP {
			anchor.After = append(anchor.After, order.GetDirectory().GetName())
		}
	}
}
