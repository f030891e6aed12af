package fleet

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/speed"

	"github.com/sublet/sublet/internal/core/notify"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Settings are the fleet's tunable rules. The table below says what each means.
type Settings struct {
	Improve, OwnerShare, OwnerPSI, Reserve, RevocableShare       float64
	Hold, Dwell, OwnerFor, Replace, LostAfter, MoveTimeout, Tick time.Duration
	ParkFor, GPURest, PreferFor, PreemptAfter                    time.Duration
	PerMin, MaxTasks                                             int
	Strategy                                                     string
	Paused, ScarceGPUs, MemberPools, Backfill, FreeHours         bool
	Queue                                                        QueueSettings
	Usage                                                        UsageSettings
	Weights                                                      Weights
	Speed                                                        speed.Settings
	Caps                                                         Caps
	Notify                                                       notify.Settings
}

// Weights scale the terms of the score. Owner is subtracted.
type Weights struct {
	Perf, Load, Mem, Spread, RTT, Prefer, Sticky, Layers, Owner float64
}

// Strategies are the ways of placing subtasks, and RankHints the ways of breaking their ties.
var (
	Strategies = []string{"fit", "pack", "spread"}
	RankHints  = []string{"first", "defrag", "load", "random"}
)

// BeatEvery is how often an agent beats and samples.
const BeatEvery = time.Second

// A quiet member goes at most QuietBeats in a row without an answer, or without sending its sample. It sends every
// sample in which its owner's share of the cores, or of their pressure, is over CalmOwner.
const (
	QuietBeats = 4
	CalmOwner  = 0.05
)

// Lease is how long an exclusive guest may run after its member last heard from a leader.
// At half of lost_after, the lease and the default grace are over before replacement is due anyway.
func (s Settings) Lease() time.Duration { return max(s.LostAfter/2, 3*BeatEvery) }

type setting struct {
	name, initial, meaning string
	value
}

// value reads and writes one field as text.
type value struct {
	get func() string
	set func(text string) error
}

func (s *Settings) table() []setting {
	const day = 24 * time.Hour
	w := &s.Weights
	return append([]setting{
		{"improve", "0.25", "gain in score that a voluntary move needs", number(&s.Improve, 10)},
		{"hold", "10s", "how long that gain must last", duration(&s.Hold, 0, day)},
		{"dwell", "60s", "rest between one move of a program and the next", duration(&s.Dwell, 0, 30*day)},
		{"per_min", "3", "no voluntary move starts once this many moves began in a minute", count(&s.PerMin, 1000)},
		{"owner_share", "0.3", "a member is hot when its owner leaves less than this share of its cores",
			number(&s.OwnerShare, 1)},
		{"owner_psi", "0.25", "a member is hot when its owner causes more CPU pressure than this", number(&s.OwnerPSI, 1)},
		{"owner_for", "6s", "unbroken hot or cool time that sets or clears busy; also how long a guest stays parked",
			duration(&s.OwnerFor, 0, day)},
		{"park_for", "15m", "how long a guest stays parked that cannot wake to save", duration(&s.ParkFor, 0, 30*day)},
		{"gpu_rest", "5m", "how long a GPU that its owner has used is kept from new work", duration(&s.GPURest, 0, day)},
		{"replace", "3s", "silence after which a member is down and its fresh work is placed anew",
			duration(&s.Replace, BeatEvery*3/2, day)},
		{"lost_after", "2m", "silence after which work with state resumes elsewhere",
			duration(&s.LostAfter, BeatEvery, 30*day)},
		{"move_timeout", "60s", "time without progress after which a move is reverted",
			duration(&s.MoveTimeout, BeatEvery, day)},
		{"tick", "1s", "how often the rebalancer looks", duration(&s.Tick, 100*time.Millisecond, day)},
		{"reserve", "0.25", "share of a member's CPU and memory that is never booked", number(&s.Reserve, 1)},
		{"strategy", "fit", "how subtasks are placed: " + strings.Join(Strategies, ", "), choice(&s.Strategy, Strategies)},
		{"free_hours", "true", "puts work where owners' past hours make them least likely to disturb it",
			flag(&s.FreeHours)},
		{"prefer_for", "100s", "how long a task holds out for a member that it prefers, and a retry for another member",
			duration(&s.PreferFor, 0, day)},
		{"revocable_share", "0.2", "share of a member's memory and disk that revocable work may book",
			number(&s.RevocableShare, 1)},
		{"scarce_gpus", "false", "keeps members with GPUs for work that wants one", flag(&s.ScarceGPUs)},
		{"member_pools", "false", "keeps each kind of work to the members whose label pool names it", flag(&s.MemberPools)},
		{"max_tasks", "0", "how many tasks may be under way at once; 0 is no limit", count(&s.MaxTasks, 1_000_000)},
		{"paused", "false", "stops voluntary moves", flag(&s.Paused)},
		{"speed.cores", "", "replaces the measured speed of members' cores, as in m1=80,m2=120",
			checked(&s.Speed.Cores, speed.Check)},
		{"speed.gpus", "", "replaces the rating of models of GPU, as in RTX 4090=70; an A100 has 100",
			checked(&s.Speed.GPUs, speed.Check)},
		{"weight.perf", "1", "score: the speed of the cores or cards, by the share that the work would get",
			number(&w.Perf, 100)},
		{"weight.load", "0.6", "score: CPU left with the program there", number(&w.Load, 100)},
		{"weight.mem", "0.3", "score: memory left with the program there", number(&w.Mem, 100)},
		{"weight.spread", "0.2", "score: few other programs there, or many if it packs", number(&w.Spread, 100)},
		{"weight.rtt", "0.3", "score: a short round trip to the bus", number(&w.RTT, 100)},
		{"weight.prefer", "0.25", "score: each matching preference", number(&w.Prefer, 100)},
		{"weight.sticky", "0.1", "score: being there already", number(&w.Sticky, 100)},
		{"weight.layers", "0.2", "score: taken off for having to fetch the layers", number(&w.Layers, 100)},
		{"weight.owner", "0.6", "score: taken off on a busy member", number(&w.Owner, 100)},
	}, slices.Concat(s.queueTable(), s.Caps.table(), s.notifyTable())...)
}

// DefaultSettings returns the settings of a new fleet.
func DefaultSettings() Settings {
	var s Settings
	for _, def := range s.table() {
		if err := def.set(def.initial); err != nil {
			panic(fmt.Sprintf("default of %s: %v", def.name, err))
		}
	}
	return s
}

// SettingNames lists the settings.
func SettingNames() []string {
	var names []string
	for _, def := range new(Settings).table() {
		names = append(names, def.name)
	}
	return names
}

// With returns s with these settings changed.
func (s Settings) With(values map[string]string) (Settings, error) {
	table := s.table()
	for _, name := range slices.Sorted(maps.Keys(values)) {
		i := slices.IndexFunc(table, func(def setting) bool { return def.name == name })
		if i < 0 {
			return Settings{}, fmt.Errorf("no setting %q; %s", name, suggest.Hint(name, "settings", SettingNames()))
		}
		if err := table[i].set(strings.TrimSpace(values[name])); err != nil {
			return Settings{}, fmt.Errorf("setting %s: %w", name, err)
		}
	}
	return s, nil
}

// withStored skips what it cannot read: a later release may have stored it.
func (s Settings) withStored(values map[string]string) Settings {
	for name, text := range values {
		if next, err := s.With(map[string]string{name: text}); err == nil {
			s = next
		}
	}
	return s
}

// Text returns one setting's value.
func (s Settings) Text(name string) string {
	for _, def := range s.table() {
		if def.name == name {
			return def.get()
		}
	}
	return ""
}

// View lists every setting with its value, default and meaning.
func (s Settings) View() *pb.SettingList {
	list, defaults := &pb.SettingList{}, DefaultSettings()
	for _, def := range s.table() {
		list.Settings = append(list.Settings, &pb.SettingView{
			Name: def.name, Value: def.get(), DefaultValue: defaults.Text(def.name), Meaning: def.meaning,
		})
	}
	return list
}

func number(field *float64, most float64) value {
	return value{
		get: func() string { return strconv.FormatFloat(*field, 'f', -1, 64) },
		set: func(text string) (err error) {
			if *field, err = strconv.ParseFloat(text, 64); err != nil || math.IsNaN(*field) || *field < 0 || *field > most {
				return fmt.Errorf("%q is not a number from 0 to %g", text, most)
			}
			return nil
		},
	}
}

func count(field *int, most int) value {
	return value{
		get: func() string { return strconv.Itoa(*field) },
		set: func(text string) (err error) {
			if *field, err = strconv.Atoi(text); err != nil || *field < 0 || *field > most {
				return fmt.Errorf("%q is not a whole number from 0 to %d", text, most)
			}
			return nil
		},
	}
}

func duration(field *time.Duration, least, most time.Duration) value {
	return value{
		get: func() string { return units.Duration(*field) },
		set: func(text string) (err error) {
			if *field, err = units.ParseDuration(text); err != nil {
				return err
			}
			if *field < least || *field > most {
				return fmt.Errorf("%s is not from %s to %s", text, units.Duration(least), units.Duration(most))
			}
			return nil
		},
	}
}

func choice(field *string, choices []string) value {
	return value{
		get: func() string { return *field },
		set: func(text string) error {
			if *field = strings.ToLower(text); !slices.Contains(choices, *field) {
				return fmt.Errorf("there is no %.80q; %s", text, suggest.Hint(text, "choices", choices))
			}
			return nil
		},
	}
}

func checked(field *string, check func(string) error) value {
	return value{func() string { return *field }, func(text string) error { *field = text; return check(text) }}
}

func flag(field *bool) value {
	return value{
		get: func() string { return strconv.FormatBool(*field) },
		set: func(text string) (err error) {
			if *field, err = strconv.ParseBool(text); err != nil {
				return fmt.Errorf("%q is neither true nor false", text)
			}
			return nil
		},
	}
}

const maxFormulaBytes = 2000

var pluginNames = []string{"limits", "fairshare", "age", "size"}

// QueueSettings choose and weigh the plugins that order waiting tasks.
type QueueSettings struct {
	Plugins, Formula           string
	FairShare, Length, Width   time.Duration
	Age                        float64
	MaxTasks, MaxCPUs, MaxGPUs int
}

// UsageSettings say how the priority service counts.
type UsageSettings struct {
	HalfLife             time.Duration
	GPU, Core, MemoryGiB float64
}

// PluginNames lists the chosen plugins.
func (q QueueSettings) PluginNames() []string {
	return strings.FieldsFunc(q.Plugins, func(r rune) bool { return r == ',' || r == ' ' })
}

// Limits are those of every user.
func (q QueueSettings) Limits() *pb.Limits {
	return &pb.Limits{Tasks: uint32(q.MaxTasks), CpuMillis: uint32(q.MaxCPUs) * 1000, Gpus: uint32(q.MaxGPUs)}
}

func (s *Settings) queueTable() []setting {
	const year = 365 * 24 * time.Hour
	q, u := &s.Queue, &s.Usage
	return []setting{
		{"plugins", strings.Join(pluginNames, ","), "what orders the queue; with none, priority and creation alone",
			value{func() string { return q.Plugins }, q.setPlugins}},
		{"formula", "", "a CEL expression for further hours of head start",
			value{func() string { return q.Formula }, q.setFormula}},
		{"precedence.fairshare", "12h", "head start of the user who has used least of their share",
			duration(&q.FairShare, 0, year)},
		{"precedence.age", "1", "head start for each hour of waiting, in hours", number(&q.Age, 1000)},
		{"precedence.length", "6h", "head start for each halving of a predicted run time", duration(&q.Length, 0, year)},
		{"precedence.width", "1d", "head start of a task that needs the whole fleet", duration(&q.Width, 0, year)},
		{"backfill", "true", "lets later tasks start while an earlier one waits for room", flag(&s.Backfill)},
		{"preempt_after", "5m", "how long a subtask runs before one of a better priority may stop it",
			duration(&s.PreemptAfter, 0, year)},
		{"limit.tasks", "0", "subtasks that each user may run at once; 0 is no limit", count(&q.MaxTasks, 1_000_000)},
		{"limit.cpu", "0", "cores that each user's tasks may book at once", count(&q.MaxCPUs, 1_000_000)},
		{"limit.gpus", "0", "GPUs that each user's tasks may have at once", count(&q.MaxGPUs, 1_000_000)},
		{"half_life", "7d", "time in which past usage comes to count half", duration(&u.HalfLife, time.Second, year)},
		{"usage.gpu", "10", "what an hour of a GPU counts for", number(&u.GPU, 1e6)},
		{"usage.core", "1", "what an hour of a core counts for", number(&u.Core, 1e6)},
		{"usage.memory", "0.125", "what an hour of a GiB of memory counts for", number(&u.MemoryGiB, 1e6)},
	}
}

func (q *QueueSettings) setPlugins(text string) error {
	q.Plugins = strings.ToLower(text)
	chosen := slices.DeleteFunc(q.PluginNames(), func(name string) bool { return name == "none" })
	for _, name := range chosen {
		if !slices.Contains(pluginNames, name) {
			return fmt.Errorf("there is no plugin %.80q; %s", name, suggest.Hint(name, "plugins", pluginNames))
		}
	}
	q.Plugins = strings.Join(slices.DeleteFunc(slices.Clone(pluginNames), func(name string) bool {
		return !slices.Contains(chosen, name)
	}), ",")
	return nil
}

// setFormula leaves the compiling to the leader, so that no client links CEL.
func (q *QueueSettings) setFormula(text string) error {
	if q.Formula = text; len(text) > maxFormulaBytes {
		return fmt.Errorf("it is over %d bytes", maxFormulaBytes)
	}
	return nil
}

func (s *Settings) notifyTable() []setting {
	n := &s.Notify
	return []setting{
		{"notify.hosts", "", "the hosts and mail domains that notifications may go to", checked(&n.Hosts, notify.CheckHosts)},
		{"notify.smtp", "", "the HOST:PORT of the server that takes their mail", checked(&n.SMTP, notify.CheckServer)},
		{"notify.from", "sublet@localhost", "the sender of that mail", checked(&n.From, notify.CheckMailbox)},
	}
}
