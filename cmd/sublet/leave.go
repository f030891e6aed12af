package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/deploy/systemd"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	agent "github.com/sublet/sublet/services/member-agent"
)

type leaving struct {
	site
	cmd          *cobra.Command
	name         string
	purge, force bool
}

func leaveCommand() *cobra.Command {
	l := &leaving{}
	cmd := &cobra.Command{
		Use: "leave", Short: "Move the guests off this machine, and take it out of the fleet", GroupID: cli.Owners,
		Args: cli.Takes,
		Long: "Drain this machine, wait until its guests have moved, revoke its key, " +
			"stop its agent and remove its systemd unit.\n\n" +
			"If some guest has nowhere to go, the machine is left drained, with nothing running, until you run this again.",
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if l.site, err = newSite(home.OfMember(), newLog()); err != nil {
				return err
			}
			l.cmd = cmd
			return l.leave(cmd.Context())
		},
	}
	cmd.Flags().BoolVar(&l.purge, "purge", false, "also delete guests' directories and caches")
	cmd.Flags().BoolVar(&l.force, "force", false,
		"leave even if guests' latest state is only here, or the fleet is out of reach")
	cmd.Flags().StringVar(&l.name, "name", "", "which member leaves, if several have joined here")
	return cmd
}

// joinedOnce lists the members that have terms here, which those that left without --purge still do.
func (l *leaving) joinedOnce() (names []string) {
	entries, _ := os.ReadDir(l.home.Member("")) // None has.
	for _, entry := range entries {
		if _, err := os.Stat(termsFile(l.home, entry.Name())); err == nil {
			names = append(names, entry.Name())
		}
	}
	return names
}

func (l *leaving) leave(ctx context.Context) (err error) {
	known := append(auth.Members(l.home), l.joinedOnce()...)
	if l.name == "" && len(auth.Members(l.home)) == 0 && len(known) > 0 {
		l.name = known[0]
	}
	if l.name, err = l.memberName(l.name); err != nil {
		return err
	}
	if !slices.Contains(known, l.name) {
		return fmt.Errorf("no member %s has joined in %s; "+
			"if it was installed with sudo, leave with sudo too, and for one of `sublet up` use `sublet drain`", l.name, l.home)
	}
	// A copy has the original's key and its supervisor's tag, and must take neither the original out nor its guests.
	credentials, _ := os.ReadFile(auth.File(l.home, pb.Role_ROLE_MEMBER, l.name)) // It has left before.
	copied := agent.IsCopy(l.home.Member(l.name), credentials)
	if copied {
		l.cmd.PrintErrf("this home is a copy, so only it leaves, and the original %s stays in the fleet\n", l.name)
	} else if l.enrolled(l.name) {
		if err := l.handOver(ctx); err != nil && (!l.force || ctx.Err() != nil) {
			return fmt.Errorf("%w\nto leave all the same, add --force; guests then resume elsewhere from their last snapshots",
				err)
		} else if err != nil {
			l.cmd.PrintErrf("warning: the fleet was not told (%v); ask an admin to run `sublet revoke %s`\n", err, l.name)
		}
	}
	// The agent sees this go, and has its guests save and stop.
	if err := os.Remove(auth.File(l.home, pb.Role_ROLE_MEMBER, l.name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err = systemd.Remove(ctx, agentUnit(l.name), homePair(l.home), string(l.home)); !copied {
		err = errors.Join(err, agent.Vacate(ctx, l.home.Member(l.name), supervisorArgs()))
	}
	if err != nil {
		return err
	}
	if !l.purge {
		say(l.cmd, "%s has left; what its guests kept is in %s, and `sublet leave --purge` deletes that",
			l.name, l.home.Member(l.name))
		return nil
	}
	if err := content.RemoveAll(l.home.Member(l.name)); err != nil {
		return err
	}
	say(l.cmd, "%s has left, and its guests' files are deleted", l.name)
	return l.forgetFleet()
}

// handOver drains the member, and has it revoked.
func (l *leaving) handOver(ctx context.Context) error {
	c, err := client.Connect(client.Options{Home: string(l.home), Member: l.name})
	if errors.Is(err, client.ErrRevoked) {
		return nil
	}
	if err != nil {
		return err
	}
	defer c.Close()
	if err := l.drain(ctx, c); err != nil && (!l.force || ctx.Err() != nil || errors.Is(err, client.ErrUnavailable)) {
		return err
	}
	// The bus may cut the connection before the answer arrives.
	if _, err := c.Revoke(ctx, l.name); !errors.Is(err, client.ErrRevoked) {
		return err
	}
	return nil
}

func (l *leaving) drain(ctx context.Context, c *client.Client) error {
	_, err := c.Drain(ctx, l.name)
	if code := client.Code(err); code == client.NotFound || code == client.Forbidden {
		return nil // It has never been heard from, or has been revoked.
	}
	if err != nil {
		return err
	}
	l.cmd.PrintErrf("waiting for the guests of %s to move\n", l.name)
	member, err := c.AwaitDrained(ctx, l.name)
	switch placed := units.Count(member.GetPlacements(), "placement"); {
	case err != nil || member.GetPlacements() == 0:
		return err
	case member.GetState() != pb.MemberState_MEMBER_STATE_UP:
		return fmt.Errorf("%s has %s, which can move only while its agent runs; start `sublet serve agent`, and leave again",
			l.name, placed)
	case !member.GetDraining():
		return fmt.Errorf("an admin has uncordoned %s meanwhile; leave again", l.name)
	default:
		return fmt.Errorf("%s is drained and runs nothing, but the state of %s has nowhere else to go yet; "+
			"leave again once there is room", l.name, placed)
	}
}

// forgetFleet frees a home that has no other identity to join another fleet.
func (l *leaving) forgetFleet() error {
	_, errUser := auth.User(l.home)
	_, errServer := auth.Stored(l.home, auth.File(l.home, pb.Role_ROLE_SERVER, ""))
	if !errors.Is(errUser, auth.ErrNotEnrolled) || !errors.Is(errServer, auth.ErrNotEnrolled) || len(l.joinedOnce()) > 0 {
		return nil
	}
	if l.home == home.Installed {
		return errors.Join(l.home.Forget(), agent.RemoveMountPoint())
	}
	return l.home.Forget()
}
