package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	agent "github.com/sublet/sublet/services/member-agent"
)

const maxLocalMembers = 64

// localFleet is a whole fleet in this process.
type localFleet struct {
	site
	listen   string
	http     net.Listener
	members  []agent.Config
	settings map[string]string
	without  []string
}

// upFlags are what `up` needs besides a localFleet's own fields.
type upFlags struct {
	members  int
	http     string
	settings []string
}

func upCommand() *cobra.Command {
	var f localFleet
	var flags upFlags
	cmd := &cobra.Command{
		Use: "up", Short: "Run a whole fleet on this machine, in the foreground", GroupID: cli.Operators, Args: cli.Takes,
		Long: "Run the bus, a leader, the metrics collector and members m1, m2 and so on, which share out the cores in turn.\n\n" +
			"Ctrl-C has the members' guests save and stop, and the next `sublet up` resumes them.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.configure(cmd, flags); err != nil {
				return err
			}
			return f.run(cmd.Context(), func(ctx context.Context) error { return f.stayUp(ctx, cmd) })
		},
	}
	cmd.Flags().IntVar(&flags.members, "members", 0, "how many members to run (default: as many as last time, or 1)")
	cmd.Flags().StringVar(&f.listen, "listen", "", listenHelp)
	cmd.Flags().StringVar(&flags.http, "http", "", "serve /healthz and /readyz on `HOST:PORT`; port 0 picks a free one")
	cmd.Flags().StringArrayVar(&flags.settings, "set", nil, "a setting, as `KEY=VALUE`; may be repeated")
	cmd.Flags().StringSliceVar(&f.without, "without", nil, "a `SERVICE` to leave out, leader or metrics; may be repeated")
	return cmd
}

func (f *localFleet) configure(cmd *cobra.Command, flags upFlags) (err error) {
	if f.settings, err = cli.ParseSettings(flags.settings); err != nil {
		return err
	}
	if err := errors.Join(checkListen(f.listen), f.checkWithout()); err != nil {
		return err
	}
	if f.site, err = newSite("", newLog()); err != nil {
		return err
	}
	// A member that is left out counts as lost, and its guests would resume without their latest state.
	if !cmd.Flags().Changed("members") {
		flags.members = max(f.home.UpMembers(), 1)
	}
	if f.members, err = shareOut(flags.members); err != nil || flags.http == "" {
		return err
	}
	if f.http, err = new(net.ListenConfig).Listen(cmd.Context(), "tcp", flags.http); err != nil {
		return cli.Usage("--http: %v; give a free HOST:PORT, such as 127.0.0.1:8080", err)
	}
	return nil
}

func (f *localFleet) stayUp(ctx context.Context, cmd *cobra.Command) error {
	if last := f.home.UpMembers(); len(f.members) < last {
		cmd.PrintErrf("warning: this fleet had %s; work on those left out will be taken for lost, unless you start again with --members %d\n",
			units.Count(last, "member"), last)
	}
	if err := f.home.SetUpMembers(len(f.members)); err != nil {
		return err
	}
	where := f.where()
	if f.http != nil {
		where += ", with health at http://" + f.http.Addr().String()
	}
	say(cmd, "ready: %s %s", units.Count(len(f.members), "member"), where)
	<-ctx.Done()
	cmd.PrintErrln("stopping: guests are saving; press Ctrl-C again not to wait for them")
	return nil
}

func (f *localFleet) checkWithout() error {
	optional := []string{fleet.Leader, fleet.Metrics}
	for _, name := range f.without {
		if !slices.Contains(optional, name) {
			return cli.Usage("--without: %.80q is no service that up can leave out; %s", name, suggest.Hint(name, "services", optional))
		}
	}
	if len(f.settings) > 0 && slices.Contains(f.without, fleet.Leader) {
		return cli.Usage("--set needs a leader; start one, then run `sublet settings set`")
	}
	return nil
}

// shareOut deals the cores to members in turn, and parts the memory evenly. With more members than cores, some share one.
func shareOut(count int) ([]agent.Config, error) {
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
		m.CPUs, m.MemoryBytes, m.StopGuests = append(m.CPUs, machine.CPUs[i%len(machine.CPUs)]), machine.MemoryBytes/uint64(count), true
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

	if !transport.start(f.bus(f.listen)).await(ctx) {
		return nil
	}
	led := !slices.Contains(f.without, fleet.Leader)
	if led {
		leaders.start(f.leader(defaultLeaderName()))
	}
	if !slices.Contains(f.without, fleet.Metrics) {
		collectors.start(f.metrics())
	}
	if f.http != nil {
		collectors.start(f.health(f.http))
	}
	if !leaders.await(ctx) || !collectors.await(ctx) {
		return nil
	}
	if err := f.set(ctx); err != nil {
		return err
	}
	for i, cfg := range f.members {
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
