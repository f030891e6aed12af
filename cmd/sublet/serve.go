package main

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
	agent "github.com/sublet/sublet/services/member-agent"
)

const listenHelp = "the loopback `HOST:PORT` of the bus; port 0 picks a free one (default: the last used, or a free one)"

func serveCommand() *cobra.Command {
	cmd := cli.Parent("serve", "Run one service alone; stopping it never stops guests")
	cmd.GroupID = cli.Operators

	var listen, leaderName string
	busCmd := serving("bus", "Run the bus: an embedded NATS server with its stores", func(s site) (service, error) {
		return s.bus(listen), checkListen(listen)
	})
	busCmd.Flags().StringVar(&listen, "listen", "", listenHelp)

	leaderCmd := serving("leader", "Run a leader; any beyond the first stand by", func(s site) (service, error) {
		if leaderName == "" {
			return s.leader(defaultLeaderName()), nil
		}
		if err := fleet.CheckName(leaderName); err != nil {
			return nil, cli.Usage("--name: %v", err)
		}
		return s.leader(leaderName), nil
	})
	leaderCmd.Flags().StringVar(&leaderName, "name", "", "the `NAME` that status shows for it (default: HOST-PID)")

	var flags agentFlags
	agentCmd := serving("agent", "Lend this machine, or part of it, as a member", func(s site) (service, error) {
		cfg, err := flags.config()
		return s.agent(flags.name, cfg), err
	})
	agentCmd.Flags().StringVar(&flags.name, "name", hostName(), "the member's `NAME`")
	agentCmd.Flags().StringVar(&flags.cpus, "cpus", "", "the cores to lend, as a `LIST` such as 0-3 (default: all)")
	agentCmd.Flags().StringVar(&flags.memory, "memory", "", "how much memory may be booked, as a `SIZE` (default: all)")
	agentCmd.Flags().StringArrayVar(&flags.labels, "label", nil, "a `KEY=VALUE` for prefer, require and avoid to name; may be repeated")

	cmd.AddCommand(busCmd, leaderCmd, agentCmd,
		serving("metrics", "Run the metrics collector, which keeps logs, stored files and traces", func(s site) (service, error) { return s.metrics(), nil }))
	return cmd
}

func serving(name, short string, build func(site) (service, error)) *cobra.Command {
	return &cobra.Command{Use: name, Short: short, Args: cli.Takes, RunE: func(cmd *cobra.Command, _ []string) error {
		s, err := newSite("", newLog())
		if err != nil {
			return err
		}
		run, err := build(s)
		if err != nil {
			return err
		}
		return run(cmd.Context(), func() { say(cmd, "ready: %s, %s", name, s.where()) })
	}}
}

func (s site) where() string {
	address, _ := s.home.Address() // Only for show.
	return fmt.Sprintf("on nats://%s, in %s", address, s.home)
}

// say prints a line of a long-running command, which carries on even if nobody is reading.
func say(cmd *cobra.Command, format string, args ...any) {
	_, _ = fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
}

func checkListen(address string) error {
	if err := busserver.CheckListen(address); err != nil && address != "" {
		return cli.Usage("--listen: %v", err)
	}
	return nil
}

type agentFlags struct {
	name, cpus, memory string
	labels             []string
}

func (f agentFlags) config() (cfg agent.Config, err error) {
	if err := fleet.CheckMemberName(f.name); err != nil {
		return cfg, cli.Usage("--name: %v", err)
	}
	machine, err := agent.ThisMachine()
	if err != nil {
		return cfg, err
	}
	cfg = agent.Config{CPUs: machine.CPUs, MemoryBytes: machine.MemoryBytes, Labels: map[string]string{}}
	if f.cpus != "" {
		if cfg.CPUs, err = units.ParseCPUs(f.cpus); err != nil {
			return cfg, cli.Usage("--cpus: %v", err)
		}
		if i := slices.IndexFunc(cfg.CPUs, func(cpu int) bool { return !slices.Contains(machine.CPUs, cpu) }); i >= 0 {
			return cfg, cli.Usage("--cpus: there is no core %d here; choose from %s", cfg.CPUs[i], units.CPUs(machine.CPUs))
		}
	}
	if f.memory != "" {
		if cfg.MemoryBytes, err = units.ParseSize(f.memory); err != nil {
			return cfg, cli.Usage("--memory: %v", err)
		}
		if cfg.MemoryBytes < units.MiB || cfg.MemoryBytes > machine.MemoryBytes {
			return cfg, cli.Usage("--memory: %s is not from 1MiB to this machine's %s", f.memory, units.Size(machine.MemoryBytes))
		}
	}
	for _, label := range f.labels {
		key, value, err := fleet.ParseTerm(label)
		switch {
		case err != nil:
			return cfg, cli.Usage("--label: %v", err)
		case fleet.NamedMember(key+"="+value) != "":
			return cfg, cli.Usage("--label: member= already stands for a member's name; use --name")
		case len(cfg.Labels) == fleet.MaxLabels:
			return cfg, cli.Usage("--label: a member may have %d labels", fleet.MaxLabels)
		}
		cfg.Labels[key] = value
	}
	return cfg, nil
}

func keeperCommand() *cobra.Command {
	return &cobra.Command{
		Use: "keeper DIR", Short: "Keep a member's guests; its agent starts this", Hidden: true, Args: cli.Takes,
		RunE: func(_ *cobra.Command, args []string) error { return agent.Keep(args[0], newLog()) },
	}
}
