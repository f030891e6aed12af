package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/sublet/sublet/internal/cli/owner"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	agent "github.com/sublet/sublet/services/member-agent"
)

// findMembers makes no site, since that would tag the owner's command as one of sublet's services.
func findMembers() (members []owner.Member, err error) {
	homes, err := home.Lenders()
	if err != nil {
		return nil, err
	}
	var searched []string
	for _, h := range homes {
		searched = append(searched, string(h))
		entries, _ := os.ReadDir(h.Member("")) // It has none that this account may know of.
		for _, entry := range entries {
			dir := h.Member(entry.Name())
			if !entry.IsDir() {
				continue
			}
			members = append(members, owner.Member{Name: entry.Name(),
				Ask: func(ctx context.Context, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error) {
					return agent.Order(ctx, dir, supervisorArgs(), req, waiting)
				}})
		}
	}
	if len(members) == 0 {
		return nil, fmt.Errorf("this account has no member in %s; lend this machine with `sublet join`, "+
			"name a MEMBER that you own elsewhere, "+
			"or run this on the machine that is lent, with sudo or %s if its agent has another account or home",
			strings.Join(searched, " or "), home.Env)
	}
	return members, nil
}
