package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	agent "github.com/sublet/sublet/services/member-agent"
)

func serveCommand() *cobra.Command {
	cmd := cli.Parent("serve", "Run one service alone; stopping it never stops guests")
	cmd.GroupID = cli.Operators

	var server busFlags
	busCmd := serving("bus", "Run the bus: an embedded NATS server with its stores and, in the fleet's own home, "+
		"the registrar", func(s site) (service, error) {
		change, err := server.change()
		return s.bus(change), err
	})
	busCmd.Long = busCmd.Short + ".\n\n" +
		"With --existing it adds one account to a NATS cluster that has JetStream, TLS, operator mode and a " +
		"full resolver, and changes nothing else there. Keep it running with both key files in place, since it " +
		"signs that account again at each revoke.\n\n" +
		"With --config-dir it writes HOST.conf for each of one or three official servers, which you start with " +
		"`nats-server -c`. Each must see that directory at the same path.\n\n" +
		"The flags are remembered. Run the leader, store, metrics, priority and warmpool services beside it."
	server.addServer(busCmd.Flags())
	server.addOthers(busCmd.Flags())

	var leaderName string
	leaderCmd := serving("leader", "Run a leader; any beyond the first stand by", func(s site) (service, error) {
		if err := fleet.CheckName(leaderName); err != nil && leaderName != "" {
			return nil, cli.Usage("--name: %v", err)
		}
		return s.leader(cmp.Or(leaderName, defaultLeaderName())), nil
	})
	leaderCmd.Flags().StringVar(&leaderName, "name", "", "the `NAME` that status shows for it (default: HOST-PID)")

	var flags agentFlags
	agentCmd := serving("agent", "Lend this machine, or part of it, as a member",
		func(s site) (service, error) { return s.flaggedAgent(&flags) })
	flags.add(agentCmd.Flags())

	var url dashboardURL
	metricsCmd := serving("metrics", "Run the metrics collector and the dashboard, and the store too while no other runs",
		func(s site) (service, error) { return s.withDashboard(s.metrics(true), url), nil })
	url.addTo(metricsCmd)

	var pools poolFlags
	poolsCmd := serving("warmpool", "Run the warm-pool service, which keeps CI runners ready for pools' jobs",
		func(s site) (service, error) { return s.warmPool(pools), pools.check() })
	pools.add(poolsCmd.Flags())

	cmd.AddCommand(busCmd, leaderCmd, agentCmd, metricsCmd,
		serving("store", "Run the store, which keeps stored files and logs",
			func(s site) (service, error) { return s.store(), nil }),
		serving("priority", "Run the priority service, which keeps usage and computes fair share",
			func(s site) (service, error) { return s.priority(), nil }),
		poolsCmd)
	return cmd
}

func serving(name, short string, build func(site) (service, error)) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cli.Takes}
	http := cmd.Flags().String("http", "", httpHelp)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		dir := ""
		if name == "agent" {
			dir = home.OfMember()
		}
		s, err := newSite(dir, newLog())
		if err != nil {
			return err
		}
		run, err := build(s)
		if err != nil {
			return err
		}
		return s.runAlone(cmd, name, *http, run)
	}
	return cmd
}

// runAlone runs one service in the foreground.
func (s site) runAlone(cmd *cobra.Command, name, http string, run service) error {
	// A bus counts as alive only once its servers can be started.
	s.health.alive.Store(name != "bus")
	stop, err := s.health.listen(cmd.Context(), http)
	if err != nil {
		return err
	}
	defer stop()
	defer s.home.KeepFromCleaning()()
	return run(cmd.Context(), func() {
		s.health.becomeReady(s.health.onBus)
		say(cmd, "ready: %s, %s", name, s.where())
	})
}

// memberName chooses which member a command means.
func (s site) memberName(given string) (string, error) {
	switch joined := auth.Members(s.home); {
	case given != "":
		if err := fleet.CheckIdentityName(given); err != nil {
			return "", cli.Usage("--name: %v", err)
		}
		return given, nil
	case len(joined) > 1:
		return "", cli.Usage("%s have joined in %s; choose one with --name", strings.Join(joined, " and "), s.home)
	case len(joined) == 1:
		return joined[0], nil
	}
	return hostName(), nil
}

func (s site) flaggedAgent(flags *agentFlags) (service, error) {
	name, err := s.memberName(flags.name)
	if err = cmp.Or(err, checkShares(s.home, flags.terms.GetShares())); err != nil {
		return nil, err
	}
	terms, err := flags.merged(s.home, name)
	if err != nil {
		return nil, err
	}
	cfg, err := agentConfig(s.home, terms)
	// An agent may be started a moment before the bus that founds its home, whose admin is then its owner.
	if cfg.StopGuests = flags.stopGuests; cfg.Owner == "" && !flags.set.Changed("owner") && !s.enrolled(name) {
		cfg.Owner = fleet.Admin
	}
	return s.agent(name, cfg), err
}

func (s site) where() string {
	site, _ := s.home.Site() // Only for show.
	scheme, addresses := "tls://", site.GetAddresses()
	if site.GetPlain() {
		scheme = "nats://"
	} else if len(site.GetAdvertised()) > 0 {
		addresses = site.GetAdvertised()
	}
	where := fmt.Sprintf("on %s%s, in %s", scheme, strings.Join(addresses, ","+scheme), s.home)
	if s.health.address != "" {
		where += ", with health at http://" + s.health.address
	}
	return where
}

// say prints a line of a long-running command, which carries on even if nobody is reading.
func say(cmd *cobra.Command, format string, args ...any) {
	_, _ = fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
}

func supervisorCommand() *cobra.Command {
	return &cobra.Command{
		Use: "keeper DIR", Short: "Supervise a member's guests; its agent starts this", Hidden: true, Args: cli.Takes,
		RunE: func(_ *cobra.Command, args []string) error { return agent.Supervise(args[0], newLog()) },
	}
}
