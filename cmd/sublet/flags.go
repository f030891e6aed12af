package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	agent "github.com/sublet/sublet/services/member-agent"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const maxShares = 32

// busFlags are remembered in the home, so each is needed only when it is to change.
type busFlags struct {
	record       pb.ServerRecord
	store, lasts string
}

// addServer adds the flags of an embedded server.
func (f *busFlags) addServer(set *pflag.FlagSet) {
	set.StringVar(&f.record.Listen, "listen", "", "the `HOST:PORT` on which the bus listens; "+
		"port 0 picks a free one (default: as last time, or loopback; with --advertise, 0.0.0.0:4222)")
	set.StringSliceVar(&f.record.Advertise, "advertise", nil,
		"the `HOST` or HOST:PORT by which other machines reach the bus; may be repeated")
	set.StringSliceVar(&f.record.Peers, "peers", nil,
		"for a bus of three servers: the `HOSTS` of the other two, with their ports if not 6222")
	set.StringVar(&f.record.PeerListen, "peer-listen", "",
		"the `HOST:PORT` on which it listens for those (default: port 6222)")
	set.StringVar(&f.lasts, "certificate-lasts", "",
		"the life of its TLS certificate, as a `DURATION`; it is renewed when a third is left (default 90d)")
}

// addOthers adds the flags for servers that sublet does not run.
func (f *busFlags) addOthers(set *pflag.FlagSet) {
	set.StringVar(&f.record.ConfigDir, "config-dir", "",
		"embed no server, and keep the configuration of an official one for each --advertise host in this `DIR`")
	set.StringSliceVar(&f.record.Existing, "existing", nil,
		"embed no server, and use the NATS cluster at these `HOSTS`, which runs in operator mode with TLS")
	set.StringVar(&f.record.OperatorKey, "operator-key", "",
		"with --existing: a `FILE` with a signing key of its operator")
	set.StringVar(&f.record.SystemCreds, "system-creds", "",
		"with --existing: the credentials `FILE` of a user of its system account")
	set.StringVar(&f.record.Ca, "ca", "",
		"with --existing: a `FILE` with the CA of its certificates (default: the system's)")
	set.StringVar(&f.store, "store", "",
		"the `SIZE` that new stores share out (default: the free disk here, or 20GiB on an existing cluster)")
}

func (f *busFlags) change() (r *pb.ServerRecord, err error) {
	r = proto.CloneOf(&f.record)
	if f.store != "" {
		if r.StoreBytes, err = units.ParseSize(f.store); err != nil {
			return nil, cli.Usage("--store: %v", err)
		}
	}
	if f.lasts != "" {
		lasts, err := units.ParseDuration(f.lasts)
		if err != nil {
			return nil, cli.Usage("--certificate-lasts: %v", err)
		}
		r.CertificateLasts = durationpb.New(lasts)
	}
	for _, path := range []*string{&r.ConfigDir, &r.OperatorKey, &r.SystemCreds, &r.Ca} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	if err = cmp.Or(err, busserver.Check(r)); err != nil {
		return nil, cli.Usage("%v", err)
	}
	return r, nil
}

// agentFlags start from the terms that a member joined with.
type agentFlags struct {
	set        *pflag.FlagSet
	name       string
	terms      pb.Terms
	stopGuests bool
}

const shareHelp = "a `PATH` that others' guests may read, or with PATH:rw also write; may be repeated"

func (f *agentFlags) add(set *pflag.FlagSet) {
	f.set = set
	set.StringVar(&f.name, "name", "", "the member's `NAME` (default: the one that has joined here, or this machine's)")
	set.StringVar(&f.terms.Cpus, "cpus", "", "the cores to lend, as a `LIST` such as 0-3 (default: all)")
	set.StringVar(&f.terms.Memory, "memory", "", "how much memory may be booked, as a `SIZE` (default: all)")
	set.StringSliceVar(&f.terms.Gpus, "gpus", nil,
		"the GPUs to lend, as a `LIST` of numbers or UUIDs, or none (default: all)")
	set.StringArrayVar(&f.terms.Labels, "label", nil,
		"a `KEY=VALUE` for prefer, require and avoid to name; may be repeated")
	set.StringArrayVar(&f.terms.Shares, "share", nil, shareHelp)
	set.StringSliceVar(&f.terms.SharedPorts, "share-port", nil, sharePortHelp)
	set.StringVar(&f.terms.PortRange, "port-range", "",
		"the `FIRST-LAST` of the ports that guests and groups are given, as for a firewall (default: 20000-32699)")
	set.BoolVar(&f.terms.UnixAccounts, "unix-accounts", false,
		"for an agent that is root: let a guest use the shares as its user's own Unix account")
	set.StringVar(&f.terms.Owner, "owner", "",
		"the `USER` of the fleet whose work runs here unconfined (default: whoever has logged in in this home)")
	set.StringVar(&f.terms.Login, "run-as", "",
		"for an agent that is root: the `ACCOUNT` that the owner's work runs as (default: whoever ran sudo)")
	set.BoolVar(&f.stopGuests, "stop-guests", false, "have guests save and stop when the agent does, as in a container")
}

func termsFile(h home.Home, member string) string {
	return filepath.Join(h.Member(member), "terms.json")
}

// merged returns a member's terms with the flags that were given in place of them. A flag given as "" clears one.
func (f *agentFlags) merged(h home.Home, member string) (*pb.Terms, error) {
	terms := &pb.Terms{}
	if err := home.ReadRecord(termsFile(h, member), terms); err != nil {
		return nil, err
	}
	if terms.GetFormat() == 0 {
		user, _ := auth.User(h) // Nobody has logged in.
		terms.Format, terms.Owner = home.Format, user.Name
		if os.Geteuid() == 0 {
			terms.Login = os.Getenv("SUDO_USER")
		}
	}
	for flag, take := range map[string]func(){
		"cpus": func() { terms.Cpus = f.terms.GetCpus() }, "memory": func() { terms.Memory = f.terms.GetMemory() },
		"label": func() { terms.Labels = given(f.terms.GetLabels()) },
		"share": func() { terms.Shares = absoluteShares(f.terms.GetShares()) },
		"owner": func() { nameOwner(terms, f.terms.GetOwner()) }, "run-as": func() { terms.Login = f.terms.GetLogin() },
		"unix-accounts": func() { terms.UnixAccounts = f.terms.GetUnixAccounts() },
		"port-range":    func() { terms.PortRange = f.terms.GetPortRange() },
		"share-port":    func() { terms.SharedPorts = given(f.terms.GetSharedPorts()) },
	} {
		if f.set.Changed(flag) {
			take()
		}
	}
	var err error
	if f.set.Changed("gpus") {
		terms.Gpus, err = resolveGPUs(given(f.terms.GetGpus()))
	}
	return terms, err
}

// nameOwner keeps the id that a name was found to stand for, or a command that is repeated at each start would hand
// the machine to the next person of that name.
func nameOwner(terms *pb.Terms, name string) {
	if name == "" || name != terms.GetOwnerName() {
		terms.Owner, terms.OwnerName = name, ""
	}
}

// given leaves out the "" with which a flag is cleared.
func given(values []string) []string {
	return slices.DeleteFunc(slices.Clone(values), func(v string) bool { return v == "" })
}

const noGPUs = "none"

// resolveGPUs turns numbers, ranges of them and UUIDs into the UUIDs of this machine's cards.
func resolveGPUs(list []string) (uuids []string, err error) {
	if len(list) == 0 || len(list) == 1 && strings.EqualFold(list[0], "all") {
		return nil, nil
	}
	if len(list) == 1 && strings.EqualFold(list[0], noGPUs) {
		return []string{noGPUs}, nil
	}
	cards, err := agent.GPUs(context.Background())
	if err != nil {
		return nil, fmt.Errorf("--gpus: %w", err)
	}
	for _, item := range list {
		indexes, _ := units.ParseCPUs(item) // Then it is a UUID, or nothing.
		found := 0
		for _, card := range cards {
			if slices.Contains(indexes, card.Index) || strings.EqualFold(strings.TrimSpace(item), card.UUID) {
				uuids, found = append(uuids, card.UUID), found+1
			}
		}
		if found < max(len(indexes), 1) {
			return nil, cli.Usage("--gpus: %.80q is not among this machine's %s; `nvidia-smi -L` lists them",
				item, units.Count(len(cards), "GPU"))
		}
	}
	return uuids, nil
}

// absoluteShares is for what is remembered, and so will be read in another working directory.
func absoluteShares(texts []string) []string {
	paths := given(texts)
	for i, path := range paths {
		if abs, err := filepath.Abs(path); err == nil {
			paths[i] = abs
		}
	}
	return paths
}

func agentConfig(h home.Home, terms *pb.Terms) (cfg agent.Config, err error) {
	machine, err := agent.ThisMachine()
	if err != nil {
		return cfg, err
	}
	cfg = agent.Config{
		CPUs: machine.CPUs, MemoryBytes: machine.MemoryBytes, Owner: terms.GetOwner(), Login: terms.GetLogin(),
	}
	if uuids := terms.GetGpus(); len(uuids) > 0 {
		cfg.LendsGPU = func(card gpu.Card) bool { return slices.Contains(uuids, card.UUID) }
	}
	if terms.GetCpus() != "" {
		if cfg.CPUs, err = units.ParseCPUs(terms.GetCpus()); err != nil {
			return cfg, cli.Usage("--cpus: %v", err)
		}
		if i := slices.IndexFunc(cfg.CPUs, func(cpu int) bool { return !slices.Contains(machine.CPUs, cpu) }); i >= 0 {
			return cfg, cli.Usage("--cpus: there is no core %d here; choose from %s", cfg.CPUs[i], units.CPUs(machine.CPUs))
		}
	}
	if terms.GetMemory() != "" {
		if cfg.MemoryBytes, err = units.ParseSize(terms.GetMemory()); err != nil {
			return cfg, cli.Usage("--memory: %v", err)
		}
		if cfg.MemoryBytes < units.MiB || cfg.MemoryBytes > machine.MemoryBytes {
			return cfg, cli.Usage("--memory: %s is not from 1MiB to this machine's %s",
				terms.GetMemory(), units.Size(machine.MemoryBytes))
		}
	}
	if err := fleet.CheckName(cfg.Owner); err != nil && cfg.Owner != "" {
		return cfg, cli.Usage("--owner: %v", err)
	}
	if cfg.Owner == "" {
		cfg.Login = ""
	}
	if cfg.Labels, err = parseLabels(terms.GetLabels()); err != nil {
		return cfg, err
	}
	if cfg.SharedPorts, cfg.SharesAllPorts, err = parseSharedPorts(terms.GetSharedPorts()); err != nil {
		return cfg, err
	}
	if cfg.PortRange, err = parsePortRange(terms.GetPortRange()); err != nil {
		return cfg, err
	}
	if cfg.UnixAccounts = terms.GetUnixAccounts(); cfg.UnixAccounts && os.Geteuid() != 0 {
		return cfg, cli.Usage("--unix-accounts needs an agent that is root; use sudo, or give --unix-accounts=false")
	}
	cfg.Shares, err = parseShares(h, terms.GetShares())
	return cfg, err
}

const sharePortHelp = "a TCP `PORT` of this machine that others' guests may reach; may be repeated. " +
	"With all, they run in this machine's own network"

func parseSharedPorts(texts []string) (ports []uint32, all bool, err error) {
	for _, text := range given(texts) {
		switch port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16); {
		case strings.EqualFold(text, "all"):
			all = true
		case err != nil || port == 0:
			return nil, false, cli.Usage("--share-port: %.80q is no port; give a number from 1 to 65535, or all", text)
		default:
			ports = append(ports, uint32(port))
		}
	}
	if ports = slices.Compact(slices.Sorted(slices.Values(ports))); len(ports) > maxShares {
		return nil, false, cli.Usage("--share-port: a member may share %d ports; share fewer, or all", maxShares)
	}
	return ports, all, nil
}

func parsePortRange(text string) (*pb.PortRange, error) {
	const firstUnprivileged = 1024
	if text == "" {
		return nil, nil
	}
	from, to, _ := strings.Cut(text, "-")
	first, errFirst := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, errLast := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if errFirst != nil || errLast != nil || first < firstUnprivileged || last < first {
		return nil, cli.Usage("--port-range: %.80q is no range of ports from %d to 65535; write one such as 20000-20099",
			text, firstUnprivileged)
	}
	return &pb.PortRange{First: uint32(first), Count: uint32(last - first + 1)}, nil
}

func parseLabels(texts []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, label := range texts {
		key, value, err := fleet.ParseTerm(label)
		switch {
		case err != nil:
			return nil, cli.Usage("--label: %v", err)
		case fleet.NamedMember(key+"="+value) != "":
			return nil, cli.Usage("--label: member= already stands for a member's name; use --name")
		case len(labels) == fleet.MaxLabels:
			return nil, cli.Usage("--label: a member may have %d labels", fleet.MaxLabels)
		}
		labels[key] = value
	}
	return labels, nil
}

// parseShares lets a path be missing, as a disk that is not mounted yet is.
// checkShares is for flags that have just been typed.
func parseShares(h home.Home, texts []string) (shares []*pb.Share, err error) {
	if len(texts) > maxShares {
		return nil, cli.Usage("--share: a member may share %d paths; share a directory above them", maxShares)
	}
	for _, text := range texts {
		path, writable := strings.CutSuffix(strings.TrimSuffix(text, ":ro"), ":rw")
		if path == "" {
			return nil, cli.Usage("--share: %q has no path; write PATH or PATH:rw", text)
		}
		if path, err = filepath.Abs(path); err != nil {
			return nil, err
		}
		if why := unshareable(home.Resolve(path), writable, h.Private()); why != "" {
			return nil, cli.Usage("--share: %s %s", path, why)
		}
		shares = append(shares, &pb.Share{Path: path, Writable: writable})
	}
	return shares, nil
}

func unshareable(path string, writable bool, private []string) string {
	for _, system := range []string{"/proc", "/dev", "/sys"} {
		if home.Within(path, system) || home.Within(system, path) {
			return "would show guests the machine's processes or devices; share only directories of data"
		}
	}
	for _, dir := range private {
		switch {
		case home.Within(dir, path):
			return fmt.Sprintf("is part of %s, which holds sublet's keys; keep what is shared elsewhere", dir)
		case writable && home.Within(path, dir):
			return fmt.Sprintf("holds %s, which guests could then move or replace; "+
				"share it without :rw, or a directory beside it", dir)
		}
	}
	return ""
}

func checkShares(h home.Home, texts []string) error {
	shares, err := parseShares(h, given(texts))
	for _, share := range shares {
		if _, err := os.Stat(share.GetPath()); err != nil {
			return cli.Usage("--share: %v; write PATH or PATH:rw", err)
		}
		for _, outer := range shares {
			if top, path := home.Resolve(outer.GetPath()), home.Resolve(share.GetPath()); outer.GetWritable() && top != path &&
				home.Within(top, path) {
				return cli.Usage("--share: %s lies in %s, all of which guests may write to; leave one of the two out",
					share.GetPath(), outer.GetPath())
			}
		}
	}
	return err
}
