package request

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/plugins"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// circle returns the way by which a task in a request would wait for itself, or nil.
func circle(work *pb.Program, request []*pb.Definition) []string {
	seen := fleet.Set{}
	var follow func(name string) []string
	follow = func(name string) []string {
		i := slices.IndexFunc(request, func(def *pb.Definition) bool {
			return def.GetProgram().GetName() == name && def.GetProgram().GetKeyspace() == work.GetKeyspace()
		})
		if i < 0 || seen.Has(name) {
			return nil
		}
		seen.Add(name)
		for _, entry := range request[i].GetTask().GetAfter() {
			if _, next := fleet.SplitAfter(entry); next == work.GetName() {
				return []string{name, next}
			} else if way := follow(next); way != nil {
				return append([]string{name}, way...)
			}
		}
		return nil
	}
	return follow(work.GetName())
}

func field(key, format string, args ...any) error {
	return &definition.FieldError{Key: key, Err: fmt.Errorf(format, args...)}
}

// checkSubmission is given the definitions that come before this one, and its whole request.
func (s *Definitions) checkSubmission(def *pb.Definition, earlier, request []*pb.Definition) error {
	work, key := def.GetProgram(), def.GetTask().GetKey()
	keyspace, name := work.GetKeyspace(), work.GetName()
	beside := func(same func(*pb.Definition) bool) bool {
		return slices.ContainsFunc(earlier,
			func(o *pb.Definition) bool { return o.GetProgram().GetKeyspace() == keyspace && same(o) })
	}
	switch old, holder := s.Doc.Tasks.Get(fleet.ProgramID(work)), s.Doc.Tasks.ByKey(keyspace, key); {
	case name != "" && beside(func(o *pb.Definition) bool { return o.GetProgram().GetName() == name }):
		return field("name", "%s is defined twice; give each its own name", name)
	case old != nil:
		return field("name", "there is already a task %s (%s); choose another name, or run `sublet delete %s` first",
			name, reason.TaskState(old), name)
	case def.GetTask() == nil:
		return nil
	case s.Doc.Programs.Get(fleet.ProgramID(work)) != nil:
		return field("name", "there is already a program %s; choose another name", name)
	case holder != nil:
		other := holder.GetWork().GetName()
		return field("key", "%q is already the key of %s (%s); choose another, or run `sublet delete %s` first",
			key, other, reason.TaskState(holder), other)
	case key != "" && beside(func(o *pb.Definition) bool { return o.GetTask().GetKey() == key }):
		return field("key", "%q is given twice; give each task its own", key)
	}
	if way := circle(work, request); way != nil {
		return field("after", "makes a circle, %s; break it", strings.Join(way, " after "))
	}
	for _, entry := range def.GetTask().GetAfter() {
		_, after := fleet.SplitAfter(entry)
		if slices.ContainsFunc(request, func(o *pb.Definition) bool {
			return o.GetTask() != nil && o.GetProgram().GetKeyspace() == keyspace && o.GetProgram().GetName() == after
		}) {
			continue
		}
		if s.Doc.Tasks.Get(fleet.Qualify(keyspace, after)) == nil {
			return field("after", "no task %q; %s", after, suggest.Hint(after, "tasks", s.Doc.Find.TaskNames(keyspace)))
		}
		if _, why := s.work.Tasks.Dependency(keyspace, entry); why != "" {
			return field("after", "%s, so this could never start; retry that first, or wait for something else", why)
		}
	}
	return cmp.Or(s.checkAnchor(work, request), s.checkFeasible(def))
}

// checkAnchor lets the program that a task is colocated with come in the same request.
func (s *Definitions) checkAnchor(work *pb.Program, request []*pb.Definition) error {
	name, id := work.GetColocateWith(), fleet.Qualify(work.GetKeyspace(), work.GetColocateWith())
	anchor := s.Doc.Programs.Get(id)
	for _, def := range request {
		isProgram := def.GetTask() == nil && def.GetRecipe() == nil && def.GetPool() == nil
		if isProgram && fleet.ProgramID(def.GetProgram()) == id {
			anchor = def.GetProgram()
		}
	}
	switch {
	case name == "":
	case anchor == nil || anchor.GetDeleting():
		return field("colocate_with", "no program %q; %s",
			name, suggest.Hint(name, "programs", s.Doc.Find.ProgramNames(work.GetKeyspace())))
	case anchor.GetLockstep():
		return field("colocate_with", "nothing can follow the ranks of a group; have each rank's command start it instead")
	}
	return nil
}

func (s *Definitions) checkFeasible(def *pb.Definition) error {
	for i, step := range def.GetRecipe().GetSteps() {
		if each := step.GetEach(); each.GetCount() > 0 && each.GetManifest() == "" {
			return field(fmt.Sprintf("steps.%d.each", i+1), "its lines have not been stored")
		}
	}
	if pin := def.GetProgram().GetPin(); pin != "" {
		if _, err := s.Doc.Find.Member(pin); err != nil {
			return field("pin", "%w", err)
		}
	}
	for i, step := range def.GetRecipe().GetSteps() {
		key, spec := "needs", definition.StepSpec(def.GetRecipe(), step)
		if step.GetNeeds() != nil {
			key = fmt.Sprintf("steps.%d.needs", i+1)
		}
		if err := s.queue.ValidateStep(def.GetTask(), def.GetProgram(), def.GetRecipe(), step); err != nil {
			if errors.As(err, new(plugins.Refusal)) {
				return err
			}
			return &definition.FieldError{Key: key, Err: err}
		}
		if why := s.view.NeverFits(def.GetProgram(), def.GetTask(), spec, s.Doc.Members.All()); why != "" {
			return field(key, "no member could take %s even when empty: %s", cmp.Or(def.GetProgram().GetName(), "it"), why)
		}
	}
	return nil
}

var notInNames = regexp.MustCompile(`[^A-Za-z0-9_-]+`)

// nameFor makes a name such as train-12 from a command such as python train.py.
func (s *Definitions) nameFor(def *pb.Definition, reserved fleet.Set) string {
	command := def.GetRecipe().GetSteps()[0].GetCommand()
	word := path.Base(command[0])
	if len(command) > 1 && path.Ext(command[1]) != "" && !strings.ContainsAny(command[1], " =") &&
		!strings.HasPrefix(command[1], "-") {
		word = path.Base(command[1])
	}
	// With one word for them all, a job's number is enough to find it.
	if def.GetTask().GetType() == fleet.SlurmType {
		word = fleet.SlurmType
	}
	word = strings.Trim(notInNames.ReplaceAllString(strings.TrimSuffix(word, path.Ext(word)), "-"), "-_")
	for keyspace, n := def.GetProgram().GetKeyspace(), s.Doc.Head.GetTasks()+1; ; n++ {
		name := fmt.Sprintf("%.40s-%d", cmp.Or(word, "task"), n)
		if id := fleet.Qualify(keyspace, name); s.Doc.Work(id) == nil && s.Doc.Pools.Get(id) == nil &&
			s.Doc.Tasks.ByKey(keyspace, name) == nil && !reserved.Has(name) {
			return name
		}
	}
}

// submit stores a task that has been checked. reserved holds the names and keys in its request.
func (s *Definitions) submit(caller string, def *pb.Definition, reserved fleet.Set, dryRun bool) *pb.Effect {
	t, work, recipe := def.GetTask(), def.GetProgram(), def.GetRecipe()
	if work.GetName() == "" {
		work.Name = s.nameFor(def, reserved)
	}
	effect := &pb.Effect{Name: work.GetName(), Result: "submitted", Note: s.unknownMember(work, recipe.GetSteps()...)}
	if s.Doc.Members.Len() == 0 {
		effect.Note = "it will wait, since the fleet has no member; add one with `sublet invite member`"
	}
	if len(recipe.GetNotify()) > 0 && s.Doc.Contacts.Get(work.GetUser()) == nil {
		effect.Note = cmp.Or(effect.GetNote(), "you have no address to be notified at; give one with `sublet notify add`")
	}
	if dryRun {
		return effect
	}
	s.Doc.Head.Tasks++
	work.Serial, work.CreatedAt = s.NewSerial(), s.Timestamp()
	recipe.Keyspace, recipe.Name = work.GetKeyspace(), work.GetName()
	t.Work, t.Id, t.Key, t.Steps =
		work, s.Doc.Head.GetTasks(), cmp.Or(t.GetKey(), work.GetName()), uint32(len(recipe.GetSteps()))
	t.State, t.ChangedAt = fleet.Pending, s.Timestamp()
	s.Doc.Recipes.Put(recipe)
	s.work.Records.EnterStep(t, 1)
	s.Doc.Tasks.Put(t)
	s.EmitWork(t.GetWork(), "task.submitted", caller, "is submitted")
	return effect
}
