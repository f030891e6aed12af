//go:build !linux

package agent

import (
	"context"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Order fails: the agent needs Linux.
func Order(context.Context, string, []string, *pb.OwnerRequest, func([]string)) (*pb.OwnerReply, error) {
	return nil, errUnsupported
}
