package fleet

import (
	"fmt"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// GuestVariables returns the SUBLET_ variables that a guest starts with.
func GuestVariables(order *pb.Order, spec *pb.Spec, member string, ports []uint32) map[string]string {
	vars := map[string]string{
		"SUBLET_NAME":    order.GetName(),
		"SUBLET_MEMBER":  member,
		"SUBLET_ATTEMPT": fmt.Sprint(order.GetAttempt()),
		"SUBLET_INDEX":   fmt.Sprint(order.GetIndex()),
		"SUBLET_SLOTS":   fmt.Sprint(max(1, (spec.GetNeeds().GetCpuMillis()+999)/1000)),
	}
	for i, port := range ports {
		vars[fmt.Sprint("SUBLET_PORT_", i)] = fmt.Sprint(port)
		if i == 0 {
			vars["SUBLET_PORT"] = fmt.Sprint(port)
		}
	}
	return vars
}

func ownVariable(name string) bool {
	return strings.HasPrefix(name, "SUBLET_") || name == "CUDA_VISIBLE_DEVICES"
}

// Expand replaces each ${SUBLET_…} in text, and leaves everything else as typed.
func Expand(text string, vars map[string]string) string {
	return placeholder.ReplaceAllStringFunc(text, func(match string) string {
		if val, ok := vars[match[len("${"):len(match)-len("}")]]; ok {
			return val
		}
		return match
	})
}
