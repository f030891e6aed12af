package admin

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"os/user"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func inviteCommand() *cobra.Command {
	cmd := cli.Parent("invite", "Print a token with which a machine or a person enrols")
	cmd.AddCommand(
		inviting(pb.Role_ROLE_MEMBER, "member [NAME]", "Invite a machine to lend itself",
			"on that machine, run: sublet join TOKEN --owner USER"),
		inviting(pb.Role_ROLE_USER, "user [NAME]", "Invite a person, or yourself on another machine",
			"there, run: sublet login TOKEN"),
		inviting(pb.Role_ROLE_SERVER, "server NAME", "Invite a further server of the bus, with a standby leader",
			"on that machine, run: sublet join TOKEN --advertise HOST --peers HOST,HOST"),
	)
	return cmd
}

func inviting(role pb.Role, use, short, next string) *cobra.Command {
	opts, expires := client.InviteOptions{}, ""
	cmd := cli.Command(use, short, func(ctx context.Context, s *cli.Session) error {
		reply, err := s.Invite(ctx, role, opts)
		if err != nil {
			return err
		}
		invitation := reply.GetInvitation()
		err = s.Result(reply, func(out *cli.Page) { out.Line("%s", reply.GetToken()) })
		s.Remark("good for %s until %s; %s",
			units.Count(invitation.GetUsesLeft(), "use"), cli.Clock(invitation.GetExpiresAt()), next)
		if reply.GetNote() != "" {
			s.Remark("%s", reply.GetNote())
		}
		if !slices.ContainsFunc(reply.GetAddresses(), reachable) {
			s.Remark("warning: the bus is on %s, so the token works only on this machine; "+
				"for others, start it with --advertise HOST", strings.Join(reply.GetAddresses(), ", "))
		}
		return err
	})
	cmd.Long = short + ".\n\nOnly the token goes to stdout. " +
		"Whoever has it can enrol, so send it as you would a password; `sublet revoke` withdraws it."
	cmd.Flags().StringVar(&expires, "expires", "24h", "how long the token is good for, as a `DURATION`")
	if opts.Uses = 1; role != pb.Role_ROLE_SERVER {
		cmd.Flags().Uint32Var(&opts.Uses, "uses", 1, "how many may enrol with it")
	}
	if role == pb.Role_ROLE_USER {
		cmd.Flags().StringSliceVar(&opts.Keyspaces, "keyspace", nil, "a shared `KEYSPACE` to add them to; may be repeated")
		cmd.Flags().StringVar(&opts.UnixAccount, "unix-account", "",
			"the `ACCOUNT` as which their guests use the shares of members that have --unix-accounts")
		cmd.Flags().BoolVar(&opts.Admin, "admin", false, "make them an admin")
		cmd.Flags().StringVar(&opts.UserID, "id", "", "let the revoked user with this `ID` back in, with all that was theirs")
	}
	cmd.PreRunE = func(_ *cobra.Command, args []string) (err error) {
		if len(args) > 0 {
			opts.Name = args[0]
			if err := fleet.CheckIdentityName(opts.Name); err != nil {
				return cli.Usage("%v", err)
			}
		}
		if opts.Lasts, err = units.ParseDuration(expires); err != nil || opts.Lasts == 0 {
			return cli.Usage("--expires: %v", cmp.Or(err, errors.New("a token must last a while; write a time such as 2h")))
		}
		if opts.Uses == 0 {
			return cli.Usage("--uses: a token needs at least one")
		}
		return nil
	}
	return cmd
}

func reachable(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return host != "localhost" && !net.ParseIP(host).IsLoopback()
}

func loginCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "login TOKEN", Short: "Enrol as a user, with a token from `sublet invite user`", Args: cli.Takes,
	}
	name := cmd.Flags().String("name", "", "your `NAME`, if the token gives none (default: your login name here)")
	cli.JSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		token, err := cli.Token(cmd, args[0])
		if err != nil {
			return err
		}
		identity, err := client.Login(cmd.Context(), "", token, cmp.Or(*name, loginName()))
		if client.Code(err) == client.Conflict || client.Code(err) == client.Invalid {
			return errors.Join(err, errors.New("the token is still good, and --name chooses the name"))
		}
		if err != nil {
			return err
		}
		p := cli.PrinterOf(cmd)
		if *name != "" && *name != identity.GetName() {
			p.Remark("warning: the token is for %s, so --name is not used", identity.GetName())
		}
		return p.Result(identity, func(out *cli.Page) {
			out.Line("logged in as %s; your keyspaces: %s",
				identity.GetName(), strings.Join(append([]string{fleet.IdentityID(identity)}, identity.GetKeyspaces()...), ", "))
		})
	}
	return cmd
}

func loginName() string {
	name := os.Getenv("USER")
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	return strings.ReplaceAll(name, ".", "-")
}

func revokeCommand() *cobra.Command {
	cmd := cli.Command("revoke NAME", "Cut off a member, user or server at once, or withdraw an invitation",
		func(ctx context.Context, s *cli.Session) error {
			return s.Effects(s.Revoke(ctx, s.Args[0]))
		})
	cmd.Long = cmd.Short + ".\n\nA member's work resumes elsewhere from its snapshots; " +
		"drain it first to keep its latest state. A user's work carries on." +
		"\n\nNothing of a user's is deleted, and whoever is next invited under the name gets none of it. " +
		"After a lost laptop, `sublet invite user NAME --id ID` gives the same person a new key."
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	return cmd
}

func usersCommand() *cobra.Command {
	return cli.Command("users", "List who has enrolled, and the invitations that are open",
		func(ctx context.Context, s *cli.Session) error {
			all, err := s.Identities(ctx)
			if err != nil {
				return err
			}
			return s.Result(cli.Object{
				{"you", s.Name()}, {"identities", cli.JSONList(all.GetIdentities())},
				{"invitations", cli.JSONList(all.GetInvitations())},
			}, func(out *cli.Page) {
				out.Line("you are %s", s.Name())
				rows := append(cli.Heading("NAME|ROLE|KEYS|SHARED KEYSPACES|ENROLLED|ID"),
					[]string{fleet.Admin, "admin", "the fleet's own"})
				for _, i := range all.GetIdentities() {
					keys := cli.Number(uint32(len(i.GetKeys())))
					if fleet.Revoked(i) {
						keys = "revoked"
					}
					rows = append(rows, []string{
						i.GetName(), roleWord(i.GetRole(), i.GetAdmin()), keys, strings.Join(i.GetKeyspaces(), ","),
						cli.Clock(i.GetEnrolledAt()), fleet.IdentityID(i),
					})
				}
				rows[1] = append(rows[1], "", "", fleet.Admin)
				if out.Table("", rows...); len(all.GetInvitations()) == 0 {
					return
				}
				out.Line("")
				out.List("INVITATION|ROLE|FOR|USES LEFT|EXPIRES|BY", cli.Map(all.GetInvitations(), func(i *pb.Invitation) []string {
					return []string{
						i.GetId(), roleWord(i.GetRole(), i.GetAdmin()), cmp.Or(i.GetName(), "anyone"), cli.Number(i.GetUsesLeft()),
						cli.Clock(i.GetExpiresAt()), i.GetInvitedBy(),
					}
				}))
			})
		})
}

func roleWord(role pb.Role, admin bool) string {
	if admin {
		return "admin"
	}
	return fleet.Word(role)
}
