package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const completeWithin = time.Second

// Complete offers the fleet's own names for the argument that the usage line says comes next.
// Errors leave it with nothing to offer.
func Complete(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	words := strings.Fields(cmd.Use)[1:]
	if len(args) >= len(words) && !strings.HasSuffix(cmd.Use, "…") {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	c, err := connect(cmd)
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(cmd.Context(), completeWithin)
	defer cancel()
	switch strings.Trim(words[min(len(args), len(words)-1)], "[]…") {
	case "NAME":
		work, _ := c.Work(ctx, client.WorkOptions{All: true})
		work = slices.DeleteFunc(work, func(w *pb.WorkView) bool { return w.GetKeyspace() != c.Keyspace() })
		return Map(work, (*pb.WorkView).GetName), cobra.ShellCompDirectiveNoFileComp
	case "MEMBER":
		members, _ := c.Members(ctx, client.MemberOptions{Brief: true})
		return Map(members, (*pb.MemberView).GetName), cobra.ShellCompDirectiveNoFileComp
	case "MOVE":
		moves, _ := c.Moves(ctx)
		return Map(moves, (*pb.Move).GetId), cobra.ShellCompDirectiveNoFileComp
	case "KEY=VALUE":
		return Map(fleet.SettingNames(), func(name string) string { return name + "=" }), cobra.ShellCompDirectiveNoSpace
	}
	return nil, cobra.ShellCompDirectiveNoFileComp
}
