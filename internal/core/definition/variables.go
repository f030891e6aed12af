package definition

import (
	"fmt"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Names in a subtask's working directory that are sublet's, and no part of its output.
const (
	// InputsDir holds the outputs of earlier steps, as STEP/INDEX/.
	InputsDir = "sublet-in"
	// MetaFile is where a plan writes a new meta.
	MetaFile = "sublet-meta.json"
)

// Local is what only a guest's member knows.
type Local struct {
	Member string
	Ports  []uint32
	// Item is a subtask's line of its step's list.
	Item string
}

// GuestVariables returns the variables that sublet sets for a guest.
func GuestVariables(order *pb.Order, spec *pb.Spec, local Local) map[string]string {
	batch, slots := spec.GetBatch(), max(1, (spec.GetNeeds().GetCpuMillis()+999)/1000)
	if batch.GetSlots() > 0 {
		slots = min(slots, batch.GetSlots())
	}
	vars := map[string]string{
		"SUBLET_NAME":    order.GetName(),
		"SUBLET_MEMBER":  local.Member,
		"SUBLET_ATTEMPT": fmt.Sprint(order.GetAttempt()),
		"SUBLET_INDEX":   fmt.Sprint(order.GetIndex()),
		"SUBLET_SLOTS":   fmt.Sprint(slots),
	}
	for i, port := range local.Ports {
		vars[fmt.Sprint("SUBLET_PORT_", i)] = fmt.Sprint(port)
		if i == 0 {
			vars["SUBLET_PORT"] = fmt.Sprint(port)
		}
	}
	if meet := order.GetRendezvous(); meet != nil {
		vars["RANK"], vars["NODE_RANK"], vars["WORLD_SIZE"] =
			vars["SUBLET_INDEX"], vars["SUBLET_INDEX"], fmt.Sprint(meet.GetWorldSize())
		vars["MASTER_ADDR"], vars["MASTER_PORT"] = meet.GetMasterAddr(), fmt.Sprint(meet.GetMasterPort())
	}
	if batch != nil {
		// The paths are relative, so that one which is saved in a checkpoint still holds after a move.
		vars["SUBLET_STEP"], vars["SUBLET_META"], vars["SUBLET_INPUTS"] = batch.GetStepName(), batch.GetMeta(), InputsDir
	}
	if limit := batch.GetTime().AsDuration(); limit > 0 {
		vars["SUBLET_TIME_LEFT"] = fmt.Sprint(int64(max(limit-order.GetRanFor().AsDuration(), 0).Seconds()))
	}
	if batch.GetItems() != "" {
		vars["SUBLET_ITEM"] = local.Item
	}
	if batch.GetStage() == fleet.PlanStage {
		vars["SUBLET_META_FILE"] = MetaFile
	}
	return vars
}

func ownVariable(name string) bool {
	return strings.HasPrefix(name, "SUBLET_") || name == "CUDA_VISIBLE_DEVICES"
}

// Expand replaces each ${SUBLET_…} in text, and leaves everything else as typed.
func Expand(text string, vars map[string]string) string {
	if !strings.Contains(text, "${") {
		return text
	}
	return placeholder.ReplaceAllStringFunc(text, func(match string) string {
		if val, ok := vars[match[len("${"):len(match)-len("}")]]; ok {
			return val
		}
		return match
	})
}
