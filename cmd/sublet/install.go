package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/deploy/systemd"
	"github.com/sublet/sublet/internal/home"
)

const installHelp = "run it under systemd from now on: as a unit of the system for root, and otherwise of this user"

var fleetUnit = systemd.Unit{Name: "sublet", Description: "sublet's bus and services"}

func agentUnit(member string) string { return "sublet-agent-" + member }

func homePair(h home.Home) string { return home.Env + "=" + string(h) }

// siteFor finds out before anything is changed whether an install can work.
// dir is as for home.At.
func siteFor(cmd *cobra.Command, dir string, install bool) (site, error) {
	if !install {
		return newSite(dir, newLog())
	}
	if self, _ := os.Executable(); strings.Contains(self, "/go-build") {
		return site{}, fmt.Errorf("%s is a temporary file of `go run`; install from a built program", self)
	}
	if err := systemd.Check(cmd.Context()); err != nil {
		return site{}, err
	}
	return newSite(cmp.Or(dir, home.ToInstall()), newLog())
}

// passedOn returns those of these flags that were given, as arguments.
func passedOn(set *pflag.FlagSet, names ...string) (args []string) {
	for _, name := range names {
		flag := set.Lookup(name)
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, value := range values {
			if flag.Changed {
				args = append(args, "--"+name+"="+value)
			}
		}
	}
	return args
}

func (s site) install(cmd *cobra.Command, unit systemd.Unit, args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	unit.Command, unit.Environment = append([]string{self}, args...), []string{homePair(s.home)}
	if s.home == home.Local() {
		// The unit is in a home that other machines mount too.
		unit.Needs = s.home.Auth("*")
	}
	if config, _ := os.UserConfigDir(); os.Geteuid() != 0 && home.OnNetwork(config) {
		unit.Machine = home.ThisMachine().ID
	}
	if err := unit.TakeSettings(string(s.home)); err != nil {
		return err
	}
	if unit.Command[0] != self {
		cmd.PrintErrf("root runs a copy of %s, which another account could replace; "+
			"to upgrade it, run this command again\n", self)
	}
	file, lingers, err := unit.Install(cmd.Context())
	if err != nil {
		return fmt.Errorf("%w; mend that and run the same command again", err)
	}
	say(cmd, "installed and started %s, which runs %s in %s", file, unit.Command[0], s.home)
	cmd.PrintErrf("`sublet doctor` checks it, and `journalctl%s -u %s` has its log\n", systemd.Flag(), unit.Name)
	if !lingers {
		cmd.PrintErrln("warning: it stops when you log out, unless you run `sudo loginctl enable-linger $USER`")
	}
	return nil
}
