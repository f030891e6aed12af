package main

import (
	"context"
	"errors"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/doctor"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	agent "github.com/sublet/sublet/services/member-agent"
)

// checkThisMachine measures what only a process in the owner's own session can, if this account lends the machine.
func checkThisMachine(ctx context.Context) []*pb.Finding {
	members := client.Joined(home.OfMember())
	if len(members) == 0 {
		return nil
	}
	share, err := agent.GuestsShare(ctx)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	finding := doctor.GuestsShare(share, err)
	finding.Member = members[0]
	return []*pb.Finding{finding}
}
