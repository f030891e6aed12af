// Package request carries out users' writes. Each is checked whole before anything changes.
package request

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/access"
	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Definitions applies and deletes programs, tasks, pools and accounts.
type Definitions struct {
	*commit.Commit
	view       sched.View
	members    *liveness.Tracker
	bounds     *quota.Bounds
	work       *work.Work
	queue      *dispatch.Queue
	identities *access.Identities
}

// NewDefinitions keeps nothing outside the document.
func NewDefinitions(c *commit.Commit, view sched.View, members *liveness.Tracker, bounds *quota.Bounds,
	work *work.Work, queue *dispatch.Queue, identities *access.Identities,
) *Definitions {
	return &Definitions{c, view, members, bounds, work, queue, identities}
}

// Apply stores definitions, all or none.
func (s *Definitions) Apply(caller string, req *pb.ApplyRequest) (*pb.WriteReply, error) {
	defs, err := s.checkDefinitions(caller, req.GetDefinitions())
	if err != nil {
		return nil, err
	}
	reply, reserved := &pb.WriteReply{}, fleet.Set{}
	for _, def := range defs {
		reserved.Add(def.GetProgram().GetName())
		reserved.Add(def.GetTask().GetKey())
	}
	for _, def := range defs {
		if def.GetAccount() != nil {
			reply.Effects = append(reply.Effects, s.applyAccount(caller, def.GetAccount(), req.GetDryRun()))
			continue
		}
		if def.GetPool() != nil {
			reply.Effects = append(reply.Effects, s.applyPool(caller, def.GetPool(), req.GetDryRun()))
			continue
		}
		if def.GetTask() != nil {
			reply.Effects = append(reply.Effects, s.submit(caller, def, reserved, req.GetDryRun()))
			continue
		}
		program := def.GetProgram()
		result := s.inherit(program)
		reply.Effects = append(reply.Effects,
			&pb.Effect{Name: program.GetName(), Result: result, Note: s.warning(program, def.GetSpec())})
		if req.GetDryRun() {
			continue
		}
		if result == "unchanged" {
			s.noteRevision(program)
			continue
		}
		if s.Doc.Specs.Get(program.GetSpec()) == nil {
			s.Doc.Specs.Put(def.GetSpec())
		}
		s.Doc.Programs.Put(program)
		s.EmitWork(program, "program."+result, caller, "is %s", result)
	}
	return reply, nil
}

// checkDefinitions returns them with their defaults.
func (s *Definitions) checkDefinitions(caller string, given []*pb.Definition) (defs []*pb.Definition, err error) {
	if n := len(given); n == 0 || n > definition.MaxDefinitions {
		return nil, fleet.Refuse(fleet.Invalid, "one apply takes from 1 to %d definitions, not %d",
			definition.MaxDefinitions, n)
	}
	var programs []*pb.Program
	var positions []int
	for i, def := range given {
		if def = proto.CloneOf(def); def.GetProgram() != nil {
			def.Program.User = caller
			s.keepWorkdir(def)
			s.setUnixAccount(def)
		}
		if def, err = definition.Complete(def); err == nil && def.GetAccount() == nil {
			err = cmp.Or(s.checkSecrets(def.GetSpec()), s.checkStanding(caller, def.GetProgram(), defs),
				s.checkSubmission(def, defs, given), s.checkLockstep(def.GetProgram()), s.checkPool(def))
		}
		if err != nil {
			return nil, refuseDefinition(i, err)
		}
		if def.GetAccount() != nil {
			s.identities.IdentifyUsers(def.GetAccount())
		}
		if defs = append(defs, def); def.GetTask() == nil && def.GetAccount() == nil && def.GetPool() == nil {
			programs, positions = append(programs, def.GetProgram()), append(positions, i)
		}
	}
	if i, err := definition.CheckLinks(s.Doc, programs); err != nil {
		return nil, refuseDefinition(positions[i], err)
	}
	return defs, cmp.Or(s.checkAccounts(defs), s.bounds.CheckRoom(defs))
}

// setUnixAccount leaves it out in a shared keyspace, whose other users can change the work and run commands in it.
func (s *Definitions) setUnixAccount(def *pb.Definition) {
	work := def.GetProgram()
	def.Spec = cmp.Or(def.GetSpec(), &pb.Spec{})
	if def.Spec.UnixAccount = ""; work.GetKeyspace() == work.GetUser() && def.GetPool() == nil {
		def.Spec.UnixAccount = s.Doc.Identities.Get(work.GetUser()).GetUnixAccount()
	}
}

// keepWorkdir leaves a program at the path that its files may hold, whichever clone it is applied from.
func (s *Definitions) keepWorkdir(def *pb.Definition) {
	old := s.Doc.Programs.Get(fleet.ProgramID(def.GetProgram()))
	if old != nil && !old.GetDeleting() && def.GetSpec() != nil {
		def.Spec.Workdir = s.Doc.Specs.Get(old.GetSpec()).GetWorkdir()
	}
}

func (s *Definitions) checkLockstep(program *pb.Program) error {
	if old := s.Doc.Programs.Get(fleet.ProgramID(program)); old != nil && old.GetLockstep() != program.GetLockstep() {
		return field("lockstep", "cannot be changed while %s exists; "+
			"fetch its files with `sublet get`, delete it, and apply it again", old.GetName())
	}
	return nil
}

func (s *Definitions) checkSecrets(spec *pb.Spec) error {
	for _, name := range spec.GetSecrets() {
		if s.Doc.Secrets.Get(fleet.Qualify(spec.GetKeyspace(), name)) == nil {
			return &definition.FieldError{
				Key: "secrets", Err: fmt.Errorf("%s, or make it with `sublet secret set %s`",
					strings.TrimSuffix(s.Doc.Find.NoSecret(spec.GetKeyspace(), name), "?"), name),
			}
		}
	}
	return nil
}

func refuseDefinition(index int, err error) error {
	problem := fleet.Refuse(fleet.Invalid, "%v", err)
	problem.Definition = uint32(index)
	if field, ok := errors.AsType[*definition.FieldError](err); ok {
		problem.Key = field.Key
	}
	return problem
}

// inherit fills in what a file does not decide, and says what applying the program would do.
func (s *Definitions) inherit(program *pb.Program) string {
	old := s.Doc.Programs.Get(fleet.ProgramID(program))
	if old == nil || old.GetDeleting() {
		program.Serial, program.CreatedAt = s.NewSerial(), s.Timestamp()
		return "created"
	}
	program.Serial, program.CreatedAt = old.GetSerial(), old.GetCreatedAt()
	if old.GetPinnedByHand() && program.GetPin() == "" && program.GetColocateWith() == "" && !program.GetEverywhere() {
		program.Pin, program.PinnedByHand = old.GetPin(), true
	}
	if unchanged(old, program) {
		return "unchanged"
	}
	return "updated"
}

func (s *Definitions) unknownMember(program *pb.Program, steps ...*pb.Step) string {
	named := []string{program.GetPin()}
	for _, step := range steps {
		for _, hint := range step.GetHints() {
			named = append(named, hint.GetMember())
		}
	}
	for _, term := range slices.Concat(program.GetPrefer(), program.GetRequire(), program.GetAvoid()) {
		named = append(named, fleet.NamedMember(term))
	}
	for _, name := range named {
		if name != "" && s.Doc.Members.Get(name) == nil {
			return commit.Clip(fmt.Sprintf("there is no member %q; %s", name, suggest.List("members", s.Doc.Members.IDs())))
		}
	}
	return ""
}

// warning points out what is allowed, since members come and go, but is probably a slip.
func (s *Definitions) warning(program *pb.Program, spec *pb.Spec) string {
	if unknown := s.unknownMember(program); unknown != "" {
		return unknown
	}
	if refusal := s.view.Excluded(program, program.GetPin()); program.GetPin() != "" && refusal != nil {
		return commit.Clip("it will wait, since it is pinned to " + program.GetPin() + ", which " + refusal.String())
	}
	if old := s.Doc.Programs.Get(fleet.ProgramID(program)); !old.GetDeleting() && !program.GetEverywhere() &&
		old.GetReplicas() > program.GetReplicas() {
		return "lowering replicas deletes the working directories of " +
			units.Count(old.GetReplicas()-program.GetReplicas(), "replica")
	}
	if refusal := s.view.NeverFits(program, nil, spec, s.Doc.Members.All()); refusal != "" {
		return commit.Clip("it will wait, since no member could take it even when empty: " + refusal)
	}
	return ""
}

// unchanged reports whether two programs differ in no more than the commit that their files were taken from.
func unchanged(old, program *pb.Program) bool {
	old = proto.CloneOf(old)
	old.Revision = program.GetRevision()
	return proto.Equal(old, program)
}

// noteRevision stores a program that is unchanged, if its commit is not.
func (s *Definitions) noteRevision(program *pb.Program) {
	if !proto.Equal(s.Doc.Programs.Get(fleet.ProgramID(program)).GetRevision(), program.GetRevision()) {
		s.Doc.Programs.Put(program)
	}
}
