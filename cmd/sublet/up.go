package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/deploy/systemd"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	agent "github.com/sublet/sublet/services/member-agent"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const maxLocalMembers = 64

// localFleet is a whole fleet in this process or, in a server's home that has joined, its part of one.
type localFleet struct {
	site
	server   *pb.ServerRecord
	members  []agent.Config
	settings map[string]string
	without  []string
	url      dashboardURL
	pools    poolFlags
}

// upFlags are what `up` needs besides a localFleet's own fields.
type upFlags struct {
	server           busFlags
	members          int
	http             string
	settings, shares []string
	sharedPorts      []string
	install          bool
}

func upCommand() *cobra.Command {
	var f localFleet
	var flags upFlags
	cmd := &cobra.Command{
		Use: "up", Short: "Run a whole fleet on this machine, in the foreground", GroupID: cli.Operators, Args: cli.Takes,
		Long: "Run the bus, a leader, the store, the metrics collector, " +
			"the priority and warm-pool services and members m1, m2 and so on, which share out the cores in turn.\n\n" +
			"With --advertise, other machines can join. " +
			"Ctrl-C has the members' guests save and stop, and the next `sublet up` resumes them.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.configure(cmd, &flags); err != nil {
				return err
			}
			if flags.install {
				return f.installUp(cmd)
			}
			return f.stayUp(cmd, flags.http)
		},
	}
	cmd.Flags().IntVar(&flags.members, "members", 0, "how many members to run (default: as many as last time, or 1)")
	flags.server.addServer(cmd.Flags())
	cmd.Flags().StringVar(&flags.http, "http", "", upHTTPHelp)
	f.url.addTo(cmd)
	cmd.Flags().StringArrayVar(&flags.settings, "set", nil, "a setting, as `KEY=VALUE`; may be repeated")
	cmd.Flags().StringArrayVar(&flags.shares, "share", nil, shareHelp)
	cmd.Flags().StringSliceVar(&flags.sharedPorts, "share-port", nil, sharePortHelp)
	cmd.Flags().StringSliceVar(&f.without, "without", nil,
		"a `SERVICE` to leave out, leader, store, metrics, priority or warmpool; may be repeated")
	f.pools.add(cmd.Flags())
	cmd.Flags().BoolVar(&flags.install, "install", false, installHelp)
	return cmd
}

func (f *localFleet) configure(cmd *cobra.Command, flags *upFlags) (err error) {
	if f.settings, err = cli.ParseSettings(flags.settings); err != nil {
		return err
	}
	if f.server, err = flags.server.change(); err != nil {
		return err
	}
	if err := cmp.Or(f.checkWithout(), f.pools.check()); err != nil {
		return err
	}
	if f.site, err = siteFor(cmd, "", flags.install); err != nil {
		return err
	}
	if _, err := auth.Stored(f.home, auth.File(f.home, pb.Role_ROLE_SERVER, "")); err == nil {
		if f.without = append(f.without, fleet.Store, fleet.Metrics, fleet.Priority, fleet.WarmPool); flags.members > 0 ||
			len(f.settings) > 0 {
			return cli.Usage("%s is a server that has joined, where up takes neither --members nor --set; "+
				"lend this machine with `sublet join`", f.home)
		}
		return nil
	}
	// A member that is left out counts as lost, and its guests would resume without their latest state.
	last, ranBefore := f.home.UpMembers()
	if !cmd.Flags().Changed("members") {
		if flags.members = last; !ranBefore {
			flags.members = 1
		}
	}
	if f.members, err = divideMachine(flags.members); err != nil {
		return err
	}
	if err := checkShares(f.home, flags.shares); err != nil {
		return err
	}
	ports, allPorts, err := parseSharedPorts(flags.sharedPorts)
	if err != nil {
		return err
	}
	// The unit gets these, and has another working directory.
	flags.shares = absoluteShares(flags.shares)
	shares, err := parseShares(f.home, flags.shares)
	for i := range f.members {
		f.members[i].Shares, f.members[i].SharedPorts, f.members[i].SharesAllPorts = shares, ports, allPorts
	}
	return err
}

func (f *localFleet) installUp(cmd *cobra.Command) error {
	lock, err := home.Lock(f.home.Store(""), "bus")
	if errors.Is(err, home.ErrLocked) && !systemd.Active(cmd.Context(), fleetUnit.Name) {
		return fmt.Errorf("a fleet is running in %s; stop it, then install", f.home)
	}
	if err == nil {
		_ = lock.Close() // The unit needs it next.
	}
	if _, err := busserver.Merged(f.home, f.server, false); err != nil {
		return cli.Usage("%v", err)
	}
	return f.install(cmd, fleetUnit, append([]string{"up"}, passedOn(cmd.Flags(),
		"members", "listen", "advertise", "peers", "peer-listen", "certificate-lasts", "http", "dashboard-url",
		"set", "share",
		"share-port", "without", "webhook", "poll-every")...))
}

func (f *localFleet) stayUp(cmd *cobra.Command, http string) error {
	stop, err := f.health.listen(cmd.Context(), http)
	shown := !slices.Contains(f.without, fleet.Metrics)
	if shown && !cmd.Flags().Changed("http") {
		stop, err = f.listenByDefault(cmd.Context())
	}
	if err != nil {
		return err
	}
	defer stop()
	return f.run(cmd.Context(), func(ctx context.Context) error {
		what, check := "server", f.health.onBus
		if auth.Founded(f.home) {
			c, err := client.Connect(client.Options{Home: string(f.home)})
			if err != nil {
				return err
			}
			defer c.Close()
			if err := f.recordMembers(cmd); err != nil {
				return err
			}
			what, check = units.Count(len(f.members), "member"), func(ctx context.Context) error {
				if _, err := c.Status(ctx); err != nil {
					return errors.New("no leader answers")
				}
				return nil
			}
		}
		f.health.becomeReady(check)
		say(cmd, "ready: %s %s", what, f.where())
		if at := f.dashboardAt(f.url); shown && at != "" {
			say(cmd, "the dashboard is at %s; `sublet dashboard` prints a link that signs you in", at)
		}
		if <-ctx.Done(); len(f.members) > 0 {
			cmd.PrintErrln("stopping: guests are saving; press Ctrl-C again not to wait for them")
		}
		return nil
	})
}

func (f *localFleet) recordMembers(cmd *cobra.Command) error {
	if last, _ := f.home.UpMembers(); len(f.members) < last {
		cmd.PrintErrf("warning: this fleet had %s; "+
			"work on those left out will be taken for lost, unless you start again with --members %d\n",
			units.Count(last, "member"), last)
	}
	return f.home.SetUpMembers(len(f.members))
}

func (f *localFleet) checkWithout() error {
	optional := []string{fleet.Leader, fleet.Store, fleet.Metrics, fleet.Priority, fleet.WarmPool}
	for _, name := range f.without {
		if !slices.Contains(optional, name) {
			return cli.Usage("--without: %.80q is no service that up can leave out; %s",
				name, suggest.Hint(name, "services", optional))
		}
	}
	if f.pools.webhook != "" && slices.Contains(f.without, fleet.WarmPool) {
		return cli.Usage("--webhook needs the warm-pool service; give it to `sublet serve warmpool`")
	}
	if len(f.settings) > 0 && slices.Contains(f.without, fleet.Leader) {
		return cli.Usage("--set needs a leader; start one, then run `sublet settings set`")
	}
	return nil
}

// divideMachine deals the cores and GPUs to members in turn, and parts the memory evenly.
// With more members than cores, some share one.
func divideMachine(count int) ([]agent.Config, error) {
	if count < 0 || count > maxLocalMembers {
		return nil, cli.Usage("--members: %d is not from 0 to %d", count, maxLocalMembers)
	}
	if count == 0 {
		return nil, nil
	}
	machine, err := agent.ThisMachine()
	if err != nil {
		return nil, err
	}
	members := make([]agent.Config, count)
	for i := range max(count, len(machine.CPUs)) {
		m := &members[i%count]
		m.CPUs, m.MemoryBytes, m.StopGuests =
			append(m.CPUs, machine.CPUs[i%len(machine.CPUs)]), machine.MemoryBytes/uint64(count), true
		m.LendsGPU = func(card gpu.Card) bool { return card.Index%count == i%count }
	}
	return members, nil
}

func memberName(index int) string { return fmt.Sprint("m", index+1) }

// run starts the fleet, calls use, and stops the fleet when that returns. use's context also ends if a service fails.
func (f *localFleet) run(parent context.Context, use func(context.Context) error) (err error) {
	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	next := func() *stage { return newStage(ctx, fail) }
	transport, collectors, leaders, agents := next(), next(), next(), next()
	defer func() {
		// The leader goes first, so that it takes no guest's stop for a loss; the bus goes last, to take their last output.
		for _, s := range []*stage{leaders, agents, collectors, transport} {
			s.stop()
		}
		if parent.Err() == nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()

	if !transport.start(f.bus(f.server)).await(ctx) {
		return nil
	}
	led := !slices.Contains(f.without, fleet.Leader)
	if led {
		leaders.start(f.leader(defaultLeaderName()))
	}
	stores := !slices.Contains(f.without, fleet.Store)
	if stores {
		collectors.start(f.store())
	}
	if !slices.Contains(f.without, fleet.Metrics) {
		collectors.start(f.withDashboard(f.metrics(!stores), f.url))
	}
	if !slices.Contains(f.without, fleet.Priority) {
		collectors.start(f.priority())
	}
	if !slices.Contains(f.without, fleet.WarmPool) {
		collectors.start(f.warmPool(f.pools))
	}
	// A server that has joined may be what the others are waiting for, and so cannot wait for a leader.
	if !auth.Founded(f.home) {
		return use(ctx)
	}
	if !leaders.await(ctx) || !collectors.await(ctx) {
		return nil
	}
	if err := f.set(ctx); err != nil {
		return err
	}
	for i, cfg := range f.members {
		cfg.Owner = fleet.Admin
		agents.start(f.agent(memberName(i), cfg))
	}
	if led && !agents.await(ctx) {
		return nil
	}
	return use(ctx)
}

func (f *localFleet) set(ctx context.Context) error {
	if len(f.settings) == 0 {
		return nil
	}
	c, err := client.Connect(client.Options{Home: string(f.home)})
	if err != nil {
		return err
	}
	defer c.Close()
	if _, err := c.Set(ctx, f.settings); err != nil {
		return fmt.Errorf("--set: %w", err)
	}
	return nil
}
