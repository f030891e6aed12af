package fleet

import (
	"slices"

	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Finder looks up the names that people type. Its errors say what else there is.
type Finder struct{ doc *Document }

// notAPool explains a pool's name given in place of a program's or a task's.
func (f Finder) notAPool(keyspace, name string) error {
	if f.doc.Pools.Get(Qualify(keyspace, name)) == nil {
		return nil
	}
	return Refuse(NotFound, "%s is a pool; `sublet pools` shows how it stands, and `sublet ps` its runners", name)
}

// Task returns a task, or says what the name is instead.
func (f Finder) Task(keyspace, name string) (*pb.Task, error) {
	id := Qualify(keyspace, name)
	if t := f.doc.Tasks.Get(id); t != nil {
		return t, nil
	}
	if f.doc.Programs.Get(id) != nil {
		return nil, Refuse(Invalid, "%s is a program, which runs until `sublet delete %s`; this is for tasks", name, name)
	}
	if err := f.notAPool(keyspace, name); err != nil {
		return nil, err
	}
	return nil, Refuse(NotFound, "no task %.80q; %s", name, suggest.Hint(name, "tasks", f.TaskNames(keyspace)))
}

// NoSecret says that a secret is missing, and which there are.
func (f Finder) NoSecret(keyspace, name string) string {
	var names []string
	for _, secret := range f.doc.Find.SecretsIn(keyspace) {
		names = append(names, secret.GetName())
	}
	return "keyspace " + keyspace + " has no secret " + name + "; " + suggest.Hint(name, "secrets", names)
}

// TaskNames lists a keyspace's tasks.
func (f Finder) TaskNames(keyspace string) []string {
	return slices.DeleteFunc(f.doc.Find.WorkNames(keyspace),
		func(name string) bool { return f.doc.Programs.Get(Qualify(keyspace, name)) != nil })
}

// Subtasks resolves NAME or NAME/INDEX, and returns nil if NAME is no task's.
func (f Finder) Subtasks(keyspace, text string) (t *pb.Task, index *uint32, placements []*pb.Placement, err error) {
	name, index, err := ParseReplica(text)
	if err != nil {
		return nil, nil, nil, Refuse(Invalid, "%v", err)
	}
	id := Qualify(keyspace, name)
	if t = f.doc.Tasks.Get(id); t == nil {
		return nil, nil, nil, nil
	}
	if index == nil {
		return t, nil, f.doc.Replicas(id), nil
	}
	if p := f.doc.Placements.Get(ReplicaID(id, *index)); p != nil {
		return t, index, []*pb.Placement{p}, nil
	}
	// Another step may have it.
	if t.GetSteps() == 1 && t.GetSubtasks() != nil &&
		StateOf(t.GetSubtasks(), *index) == pb.SubtaskState_SUBTASK_STATE_UNSPECIFIED {
		err = Refuse(NotFound, "%s has no subtask %d; `sublet show %s` lists them", name, *index, name)
	}
	return t, index, nil, err
}

// PageRows keeps the fullest page within one message.
const PageRows = 500

// Page returns the sorted ids that follow after, until their rows fill a page, and where the next page starts.
func Page(ids []string, after string, rows func(id string) int) (taken []string, next string) {
	start, found := slices.BinarySearch(ids, after)
	if found {
		start++
	}
	for end, total := start, 0; end < len(ids); end++ {
		if total += rows(ids[end]); total > PageRows && end > start {
			return ids[start:end], ids[end-1]
		}
	}
	return ids[start:], ""
}

// DetailedRows is how many replicas of one program carry their long texts.
const DetailedRows = 50

// Work returns a program, or the like part of a task.
func (f Finder) Work(keyspace, name string) (*pb.Program, error) {
	if program := f.doc.Work(Qualify(keyspace, name)); program != nil {
		return program, nil
	}
	if err := f.notAPool(keyspace, name); err != nil {
		return nil, err
	}
	hint := "`sublet ps --all` lists none in this keyspace"
	if names := f.doc.Find.WorkNames(keyspace); len(names) > 0 {
		hint = suggest.Hint(name, "names", names)
	}
	return nil, Refuse(NotFound, "no program or task %.80q; %s", name, hint)
}

// Replicas resolves NAME or NAME/INDEX.
func (f Finder) Replicas(keyspace, text string) (*pb.Program, []*pb.Placement, error) {
	name, index, err := ParseReplica(text)
	if err != nil {
		return nil, nil, Refuse(Invalid, "%v", err)
	}
	program, err := f.Work(keyspace, name)
	if err != nil {
		return nil, nil, err
	}
	if index == nil {
		return program, f.doc.Replicas(ProgramID(program)), nil
	}
	p := f.doc.Placements.Get(ReplicaID(ProgramID(program), *index))
	if p == nil {
		return nil, nil, Refuse(NotFound, "%s has no replica %d placed; `sublet show %s` lists them", name, *index, name)
	}
	return program, []*pb.Placement{p}, nil
}

// Member returns a member.
func (f Finder) Member(name string) (*pb.Member, error) {
	if member := f.doc.Members.Get(name); member != nil {
		return member, nil
	}
	return nil, Refuse(NotFound, "no member %.80q; %s", name, suggest.List("members", f.doc.Members.IDs()))
}

// SecretsIn returns a keyspace's secrets, by name.
func (f Finder) SecretsIn(keyspace string) []*pb.Secret {
	var secrets []*pb.Secret
	for _, secret := range f.doc.Secrets.All() {
		if secret.GetKeyspace() == keyspace {
			secrets = append(secrets, secret)
		}
	}
	return secrets
}

// ProgramNames lists a keyspace's programs.
func (f Finder) ProgramNames(keyspace string) []string {
	var names []string
	for _, p := range f.doc.Programs.All() {
		if p.GetKeyspace() == keyspace {
			names = append(names, p.GetName())
		}
	}
	return names
}

// WorkNames lists a keyspace's programs and tasks.
func (f Finder) WorkNames(keyspace string) []string {
	names := f.ProgramNames(keyspace)
	for _, t := range f.doc.Tasks.All() {
		if t.GetWork().GetKeyspace() == keyspace {
			names = append(names, t.GetWork().GetName())
		}
	}
	return names
}

// Named returns whoever has a name now, or else had it last. An id that is nobody's name stands for itself.
func (f Finder) Named(name string) *pb.Identity {
	last := f.doc.Identities.Get(name)
	if !Revoked(last) || last.GetRole() != pb.Role_ROLE_USER {
		return last
	}
	for _, i := range f.doc.Identities.All() {
		switch {
		case i.GetName() != name:
		case !Revoked(i):
			return i
		case !i.GetEnrolledAt().AsTime().Before(last.GetEnrolledAt().AsTime()):
			last = i
		}
	}
	return last
}
