package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/deploy/systemd"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// joining is one run of `join`. Everything is checked before the token is spent.
type joining struct {
	site
	cmd     *cobra.Command
	token   *auth.Token
	agent   agentFlags
	server  busFlags
	http    string
	install bool
}

func joinCommand() *cobra.Command {
	j := &joining{}
	cmd := &cobra.Command{
		Use: "join TOKEN", Short: "Enrol this machine with a token from `sublet invite`, and lend it", GroupID: cli.Joining,
		Args: cli.Takes,
		Long: "Enrol this machine and run its agent, in the foreground or with --install under systemd.\n\n" +
			"The flags are remembered, so from then on `sublet serve agent` is enough, " +
			"and the same command again only changes them. " +
			"A server's token runs a server of the bus and a standby leader instead, as `sublet up` does from then on. " +
			"With - the token is read from standard input.",
		Example: "  sublet join TOKEN --owner alice --share /data --install\n" +
			"  sudo sublet join TOKEN --owner alice --cpus 4-15 --install",
	}
	forMembers, forServers := pflag.NewFlagSet("", pflag.ContinueOnError), pflag.NewFlagSet("", pflag.ContinueOnError)
	j.agent.add(forMembers)
	j.server.addServer(forServers)
	cmd.Flags().SortFlags, forMembers.SortFlags, forServers.SortFlags = false, false, false
	cmd.Flags().BoolVar(&j.install, "install", false, installHelp)
	cmd.Flags().AddFlagSet(forMembers)
	cmd.Flags().StringVar(&j.http, "http", "", httpHelp)
	cmd.Flags().AddFlagSet(forServers)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		text, err := cli.Token(cmd, args[0])
		if err != nil {
			return err
		}
		if j.token, err = auth.ParseToken(text); err != nil {
			return err
		}
		run, foreign := j.asMember, forServers
		switch j.token.GetRole() {
		case pb.Role_ROLE_MEMBER:
		case pb.Role_ROLE_SERVER:
			run, foreign = j.asServer, forMembers
		default:
			return errors.New("that token invites a user, not a machine; " +
				"use it with `sublet login`, or ask for one from `sublet invite member`")
		}
		foreign.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed {
				err = cli.Usage("--%s does not go with a %s's token", flag.Name, fleet.Word(j.token.GetRole()))
			}
		})
		if err != nil {
			return err
		}
		dir := ""
		if j.token.GetRole() == pb.Role_ROLE_MEMBER {
			if dir, err = home.ToJoin(); err != nil {
				return err
			}
		}
		if j.site, err = siteFor(cmd, dir, j.install); err != nil {
			return err
		}
		j.cmd = cmd
		return run()
	}
	return cmd
}

// enrol spends the token, unless this home already has.
func (j *joining) enrol(name string) error {
	if j.token.SpentIn(j.home) != "" {
		return nil
	}
	identity, err := auth.Enrol(j.cmd.Context(), j.home, j.token, name)
	if code := fleet.CodeOf(err); j.token.GetName() == "" && (code == fleet.Conflict || code == fleet.Invalid) {
		return errors.Join(err, errors.New("the token is still good, and --name chooses the name"))
	}
	if err == nil {
		j.cmd.PrintErrf("joined as the %s %s\n", fleet.Word(identity.GetRole()), identity.GetName())
	}
	return err
}

func (j *joining) asMember() error {
	asked := j.agent.name
	name := cmp.Or(j.token.GetName(), j.token.SpentIn(j.home), asked, hostName())
	if asked != "" && asked != name {
		return cli.Usage("--name: this token is for %s; leave --name out, or ask for another token", name)
	}
	if err := fleet.CheckIdentityName(name); err != nil {
		return cli.Usage("--name: %v", err)
	}
	terms, err := j.agent.merged(j.home, name)
	if err = cmp.Or(err, checkShares(j.home, j.agent.terms.GetShares())); err != nil {
		return err
	}
	cfg, err := agentConfig(j.home, terms)
	if err != nil {
		return err
	}
	before, again := &pb.Terms{}, j.token.SpentIn(j.home) != ""
	if err := cmp.Or(home.ReadRecord(termsFile(j.home, name), before), j.enrol(name)); err != nil {
		return err
	}
	if owner := j.agent.terms.GetOwner(); owner != "" && (!again || terms.GetOwner() != before.GetOwner()) {
		terms.Owner, terms.OwnerName = j.findOwner(name, owner), owner
		cfg.Owner = terms.GetOwner()
	}
	if err := errors.Join(os.MkdirAll(j.home.Member(name), 0o700),
		home.WriteRecord(termsFile(j.home, name), terms)); err != nil {
		return err
	}
	if terms.GetOwner() == "" {
		j.cmd.PrintErrln("it has no --owner, so everyone's work is confined here, yours too")
	}
	if j.install {
		args := append([]string{"serve", "agent", "--name", name}, passedOn(j.cmd.Flags(), "http", "stop-guests")...)
		return j.site.install(j.cmd, systemd.Unit{
			Name: agentUnit(name), Description: fmt.Sprintf("sublet, lending this machine as %s", name),
		}, args)
	}
	cfg.StopGuests = j.agent.stopGuests
	return j.runAlone(j.cmd, "member "+name, j.http, j.site.agent(name, cfg))
}

// findOwner returns the id of a user. Taken as an id, a name is that of the first to have had it, so that is safe.
func (j *joining) findOwner(member, name string) string {
	c, err := client.Connect(client.Options{Home: string(j.home), Member: member})
	id, known := name, false
	if err == nil {
		defer c.Close()
		id, known, err = c.UserID(j.cmd.Context(), name)
	}
	switch {
	case err != nil:
		j.cmd.PrintErrf("warning: the fleet is out of reach, so --owner %s is taken as an id\n", name)
	case !known:
		j.cmd.PrintErrf("its owner is the user with the id %s, who has yet to log in or has been revoked\n", id)
	}
	return id
}

func (j *joining) asServer() error {
	if name := j.token.GetName(); name == busserver.FirstServer {
		return fmt.Errorf("the token is for a server called %s, as the fleet's first server is; "+
			"ask for one with another name", name)
	}
	change, err := j.server.change()
	if err != nil {
		return err
	}
	record, err := busserver.Merged(j.home, change, true)
	if err != nil {
		return cli.Usage("%v", err)
	}
	if err := j.enrol(""); err != nil {
		return err
	}
	if err := busserver.Remember(j.home, record); err != nil {
		return err
	}
	if j.install {
		return j.site.install(j.cmd, fleetUnit, append([]string{"up"}, passedOn(j.cmd.Flags(), "http")...))
	}
	return (&localFleet{
		site: j.site, without: []string{fleet.Store, fleet.Metrics, fleet.Priority, fleet.WarmPool},
	}).stayUp(j.cmd, j.http)
}
