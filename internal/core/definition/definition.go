// Package definition checks what users apply, gives it its defaults, and says what a guest is told of it.
package definition

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Limits on what may be applied. They keep every decision within one commit and every message within the bus's payload.
const (
	MaxDefinitions = 100
	MaxReplicas    = 1000
	MaxUnit        = 16
	MaxPorts       = 16
	maxTerms       = 32
	maxSpecBytes   = 128 * units.KiB
	maxGPUs        = 64
	maxCores       = 4096
	maxGrace       = 24 * time.Hour
)

// What a definition gets for the keys that it leaves out.
const (
	defaultGrace = 30 * time.Second
	// DefaultSnapshotEvery is the time between snapshots of work that names none.
	DefaultSnapshotEvery = 10 * time.Minute
)

// Signals are the stop signals that a spec may name.
var Signals = []string{"TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "KILL"}

var (
	envName     = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)
	placeholder = regexp.MustCompile(`\$\{(SUBLET_\w*)\}`)
)

// FieldError says which key of a definition is wrong, so that a file's reader can name the line.
type FieldError struct {
	Key string
	Err error
}

func (e *FieldError) Error() string { return e.Key + ": " + e.Err.Error() }
func (e *FieldError) Unwrap() error { return e.Err }

func wrong(key, format string, args ...any) error {
	return &FieldError{key, fmt.Errorf(format, args...)}
}

// Complete checks a definition, and returns a copy with its defaults and its spec's id filled in.
func Complete(def *pb.Definition) (*pb.Definition, error) {
	if def.GetAccount() != nil {
		return completeAccount(def.GetAccount())
	}
	if def.GetPool() != nil {
		return completePool(def)
	}
	if def.GetTask() != nil || def.GetRecipe() != nil {
		return completeTask(def)
	}
	in := def.GetProgram()
	program := &pb.Program{
		Keyspace: in.GetKeyspace(), Name: in.GetName(), Replicas: new(in.GetReplicas()), Everywhere: in.GetEverywhere(),
		Priority: in.GetPriority(), Pin: in.GetPin(), ColocateWith: in.GetColocateWith(), Feeds: slices.Clone(in.GetFeeds()),
		Prefer: slices.Clone(in.GetPrefer()), Require: slices.Clone(in.GetRequire()), Avoid: slices.Clone(in.GetAvoid()),
		Pack: in.GetPack(),
		User: in.GetUser(),
	}
	copyPlacing(program, in)
	if in == nil || in.Replicas == nil || in.GetEverywhere() {
		program.Replicas = new(uint32(1))
	}
	if program.Priority == 0 {
		program.Priority = fleet.DefaultPriority
	}
	spec := withDefaults(def.GetSpec(), program)
	if spec.GetInput() != pb.Input_INPUT_UNSPECIFIED {
		return nil, wrong("interactive", "is for tasks; reach a program with `sublet exec -it`")
	}
	if err := cmp.Or(checkProgram(program), checkTerms(program), checkSpec(spec), checkSecrets(spec)); err != nil {
		return nil, err
	}
	if err := cmp.Or(checkCommands(spec, "command"), checkPlacing(program, spec, nil)); err != nil {
		return nil, err
	}
	id, err := specID(spec)
	spec.Id, program.Spec = id, id
	return &pb.Definition{Program: program, Spec: spec}, err
}

func withDefaults(given *pb.Spec, work *pb.Program) *pb.Spec {
	spec := &pb.Spec{
		Needs: &pb.Needs{CpuMillis: fleet.DefaultCPUMillis}, Migrate: pb.Migrate_MIGRATE_STATE,
		Stop: &pb.Stop{Signal: Signals[0]},
	}
	proto.Merge(spec, given)
	spec.Keyspace, spec.User, spec.Batch, spec.Pool = work.GetKeyspace(), work.GetUser(), nil, ""
	// A group's ranks are connected across members, so they never move alive.
	spec.ModeUnnamed = given.GetMigrate() == pb.Migrate_MIGRATE_UNSPECIFIED && !work.GetLockstep()
	if millis := given.GetNeeds().GetCpuMillis(); millis > 0 {
		fleet.NameCores(spec.GetNeeds(), millis)
	}
	if needs := spec.GetNeeds(); needs.GetGpuMemoryBytes() > 0 || needs.GetGpuModel() != "" {
		needs.Gpus = max(needs.GetGpus(), 1)
	}
	if spec.Stop.Grace == nil {
		spec.Stop.Grace = durationpb.New(defaultGrace)
	}
	if spec.SnapshotEvery == nil {
		spec.SnapshotEvery = durationpb.New(DefaultSnapshotEvery)
	}
	return spec
}

func specID(spec *pb.Spec) (string, error) {
	content := proto.CloneOf(spec)
	content.Id = ""
	if content.GetShipDigest() != "" {
		content.Ship = ""
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(content)
	if err != nil {
		return "", errors.New("command, env and setup must be valid UTF-8")
	}
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:12]), nil
}

func checkProgram(p *pb.Program) error {
	if p.GetName() == "" {
		return wrong("name", "is missing; every program needs one")
	}
	names := [][2]string{{"name", p.GetName()}, {"keyspace", p.GetKeyspace()}}
	for _, optional := range [][2]string{{"pin", p.GetPin()}, {"colocate_with", p.GetColocateWith()}} {
		if optional[1] != "" {
			names = append(names, optional)
		}
	}
	for _, fed := range p.GetFeeds() {
		names = append(names, [2]string{"feeds", fed})
	}
	for _, named := range names {
		if err := fleet.CheckName(named[1]); err != nil {
			return &FieldError{named[0], err}
		}
	}
	switch {
	case p.GetReplicas() > MaxReplicas:
		return wrong("replicas", "%d is more than the limit of %d", p.GetReplicas(), MaxReplicas)
	case p.GetPriority() > fleet.MaxPriority:
		return wrong("priority", "%d is not from 1 to %d", p.GetPriority(), fleet.MaxPriority)
	case len(p.GetFeeds()) > MaxUnit:
		return wrong("feeds", "names more than %d programs", MaxUnit)
	case p.GetEverywhere() && p.GetPin() != "":
		return wrong("pin", "a program that runs everywhere cannot be pinned; use require to choose its members")
	case p.GetEverywhere() && p.GetColocateWith() != "":
		return wrong("colocate_with", "a program that runs everywhere is already beside every other; remove one of the two")
	case p.GetPin() != "" && p.GetColocateWith() != "":
		return wrong("pin", "a companion follows its anchor; pin %s instead", p.GetColocateWith())
	}
	return nil
}

// checkTerms also rewrites each term without its spaces.
func checkTerms(p *pb.Program) error {
	for i, terms := range [][]string{p.GetPrefer(), p.GetRequire(), p.GetAvoid(), p.GetLabels()} {
		key := []string{"prefer", "require", "avoid", "labels"}[i]
		if len(terms) > maxTerms {
			return wrong(key, "has more than %d terms", maxTerms)
		}
		for j, term := range terms {
			name, val, err := fleet.ParseTerm(term)
			if err != nil {
				return &FieldError{key, err}
			}
			terms[j] = name + "=" + val
		}
	}
	return nil
}

func checkSpec(s *pb.Spec) error {
	needs, ready, every := s.GetNeeds(), s.GetReady(), s.GetSnapshotEvery().AsDuration()
	grace := s.GetStop().GetGrace().AsDuration()
	switch {
	case proto.Size(s) > maxSpecBytes:
		return wrong("command", "with env and setup it is over %s; ship long text as a file", units.Size(maxSpecBytes))
	case CheckWorkdir(s.GetWorkdir()) != nil:
		return &FieldError{"ship", CheckWorkdir(s.GetWorkdir())}
	case checkInPlace(s) != nil:
		return &FieldError{"in-place", checkInPlace(s)}
	case s.GetShip() != "" && !fleet.IsManifest(s.GetShip()):
		return wrong("ship", "%.80q is not the id of a stored directory", s.GetShip())
	case needs.GetCpuMillis() > maxCores*1000:
		return wrong("needs.cpu", "%s is more than %d cores", units.Cores(needs.GetCpuMillis()), maxCores)
	case needs.GetMemoryBytes() > 0 && needs.GetMemoryBytes() < units.MiB:
		return wrong("needs.memory", "%s is too little for any process; the least is 1MiB",
			units.Size(needs.GetMemoryBytes()))
	case max(needs.GetMemoryBytes(), needs.GetDiskBytes()) > 1024*units.TiB:
		return wrong("needs", "asks for more than 1024TiB")
	case needs.GetGpus() > maxGPUs:
		return wrong("needs.gpus", "%d is more than the limit of %d; it is how many cards, not which",
			needs.GetGpus(), maxGPUs)
	case needs.GetGpuMemoryBytes() > 0 &&
		(needs.GetGpuMemoryBytes() < units.MiB || needs.GetGpuMemoryBytes() > 16*units.TiB):
		return wrong("needs.gpu_memory", "%s is not from 1MiB to 16TiB", units.Size(needs.GetGpuMemoryBytes()))
	case len(needs.GetGpuModel()) > fleet.MaxLabelLength:
		return wrong("needs.gpu_model", "is too long; write part of the name that `sublet members` shows, such as H100")
	case s.GetIdleTimeout().AsDuration() != 0 && (needs.GetGpus() == 0 || s.GetIdleTimeout().AsDuration() < time.Second):
		return wrong("idle_timeout", "is for work that asks for a GPU, and must be 1s or more")
	case needs.GetPorts() > MaxPorts:
		return wrong("needs.ports", "%d is more than the limit of %d; it is how many ports, not which",
			needs.GetPorts(), MaxPorts)
	case ready != nil && (ready.Port != nil) == (len(ready.GetCommand()) > 0):
		return wrong("ready", "takes either a port or a command")
	case ready != nil && ready.Port != nil && ready.GetPort() >= needs.GetPorts():
		return wrong("ready.port", "is an index into the program's ports, counting from 0, and needs.ports is %d; "+
			"write needs: {ports: 1} and ready: {port: 0}",
			needs.GetPorts())
	case pb.Migrate_name[int32(s.GetMigrate())] == "":
		return wrong("migrate", "is none of state, process, fresh and never")
	case s.GetFallback() != pb.Fallback_FALLBACK_UNSPECIFIED &&
		(s.GetMigrate() != pb.Migrate_MIGRATE_PROCESS || pb.Fallback_name[int32(s.GetFallback())] == ""):
		return wrong("fallback", "is stay or restart, for work with migrate: process")
	case s.GetStop().GetTo() != "" && s.GetStop().GetTo() != StopAll:
		return wrong("stop.to", "is %.20q; write all, or leave it out to signal first those that catch it",
			s.GetStop().GetTo())
	case !slices.Contains(Signals, s.GetStop().GetSignal()):
		return wrong("stop.signal", "no signal %.20q; %s",
			s.GetStop().GetSignal(), suggest.Hint(s.GetStop().GetSignal(), "signals", Signals))
	case grace < 0 || grace > maxGrace:
		return wrong("stop.grace", "is not from 0s to %s", units.Duration(maxGrace))
	case every != 0 && every < time.Second:
		return wrong("snapshot_every", "is under 1s; 0 turns snapshots off")
	}
	return checkLayers(s)
}

func checkCommands(s *pb.Spec, commandKey string) error {
	if len(s.GetCommand()) == 0 || s.GetCommand()[0] == "" {
		return wrong(commandKey, "is missing; write one such as [python, main.py]")
	}
	var values []string
	for _, name := range slices.Sorted(maps.Keys(s.GetEnv())) {
		if !envName.MatchString(name) {
			return wrong("env", "%.80q is not a variable's name; use letters, digits and _", name)
		}
		if ownVariable(name) {
			return wrong("env", "sublet sets %s itself; choose another name", name)
		}
		values = append(values, s.GetEnv()[name])
	}
	known := slices.Collect(maps.Keys(GuestVariables(&pb.Order{}, s, Local{
		Ports: make([]uint32, s.GetNeeds().GetPorts()),
	})))
	for i, texts := range [][]string{s.GetCommand(), s.GetSetup(), s.GetReady().GetCommand(), values} {
		key := []string{commandKey, "setup", "ready.command", "env"}[i]
		for _, text := range texts {
			if strings.ContainsRune(text, 0) {
				return wrong(key, "holds a NUL byte, which no process can be given")
			}
			for _, m := range placeholder.FindAllStringSubmatch(text, -1) {
				switch {
				case slices.Contains(known, m[1]):
				case m[1] == "SUBLET_PORT" || strings.HasPrefix(m[1], "SUBLET_PORT_"):
					return wrong(key, "uses %s, but needs.ports is %d; raise it (ports count from 0)", m[0], s.GetNeeds().GetPorts())
				case m[1] == "SUBLET_ITEM":
					return wrong(key, "uses %s, which only the subtasks of an each or a plan have; for an array, use ${SUBLET_INDEX}",
						m[0])
				default:
					return wrong(key, "sublet has no variable %s; %s", m[0], suggest.Hint(m[1], "variables", known))
				}
			}
		}
	}
	return nil
}

// StopAll is the value of stop.to that sends the stop signal to every process at once.
const StopAll = "all"
