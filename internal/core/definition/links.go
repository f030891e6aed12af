package definition

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// CheckLinks says what would be wrong with colocate_with and feeds once these programs were applied.
// It returns the position of the program at fault.
func CheckLinks(d *fleet.Document, programs []*pb.Program) (int, error) {
	view := linkView{d, map[string]*pb.Program{}}
	for i, p := range programs {
		if view.applied[fleet.ProgramID(p)] != nil {
			return i, wrong("name", "%s is defined twice; give each program its own name", p.GetName())
		}
		view.applied[fleet.ProgramID(p)] = p
	}
	for _, check := range []func(*pb.Program) error{view.checkTargets, view.checkCycles, view.checkSize} {
		for i, p := range programs {
			if err := check(p); err != nil {
				return i, err
			}
		}
	}
	return 0, nil
}

// linkView is the document as it would be after an apply.
type linkView struct {
	doc     *fleet.Document
	applied map[string]*pb.Program
}

func (v linkView) find(keyspace, name string) *pb.Program {
	id := fleet.Qualify(keyspace, name)
	if p := v.applied[id]; p != nil {
		return p
	}
	if p := v.doc.Programs.Get(id); !p.GetDeleting() {
		return p
	}
	return nil
}

func anchors(p *pb.Program) []string {
	if p.GetColocateWith() == "" {
		return nil
	}
	return []string{p.GetColocateWith()}
}

var links = []struct {
	key     string
	targets func(*pb.Program) []string
}{{"colocate_with", anchors}, {"feeds", (*pb.Program).GetFeeds}}

func (v linkView) checkTargets(p *pb.Program) error {
	for _, link := range links {
		for _, name := range link.targets(p) {
			if v.find(p.GetKeyspace(), name) != nil {
				continue
			}
			known := v.doc.Find.ProgramNames(p.GetKeyspace())
			for _, other := range v.applied {
				if other.GetKeyspace() == p.GetKeyspace() && !slices.Contains(known, other.GetName()) {
					known = append(known, other.GetName())
				}
			}
			return wrong(link.key, "no program %q; %s", name, suggest.Hint(name, "programs", known))
		}
	}
	if v.find(p.GetKeyspace(), p.GetColocateWith()).GetEverywhere() {
		return wrong("colocate_with", "%s runs everywhere, so every member already has it; remove colocate_with",
			p.GetColocateWith())
	}
	if v.find(p.GetKeyspace(), p.GetColocateWith()).GetLockstep() || p.GetLockstep() && len(v.companions(p)) > 0 {
		return wrong("colocate_with", "nothing can follow the ranks of a group; have each rank's command start it instead")
	}
	if companions := v.companions(p); p.GetEverywhere() && len(companions) > 0 {
		return wrong("replicas", "%s colocates with it, so it cannot run everywhere; change that program first",
			companions[0].GetName())
	}
	return nil
}

func (v linkView) checkCycles(p *pb.Program) error {
	for _, link := range links {
		seen, queue := fleet.Set{}, slices.Clone(link.targets(p))
		for ; len(queue) > 0; queue = queue[1:] {
			if queue[0] == p.GetName() {
				return &FieldError{link.key, fmt.Errorf("leads back to %s itself; break the circle", p.GetName())}
			}
			if !seen.Has(queue[0]) {
				seen.Add(queue[0])
				queue = append(queue, link.targets(v.find(p.GetKeyspace(), queue[0]))...)
			}
		}
	}
	return nil
}

func (v linkView) checkSize(p *pb.Program) error {
	for anchor := v.find(p.GetKeyspace(), p.GetColocateWith()); anchor != nil; anchor = v.find(p.GetKeyspace(),
		p.GetColocateWith()) {
		p = anchor
	}
	for unit, i := []*pb.Program{p}, 0; i < len(unit); i++ {
		if unit = append(unit, v.companions(unit[i])...); len(unit) > MaxUnit {
			return wrong("colocate_with", "more than %d programs would move with %s; split them up", MaxUnit, p.GetName())
		}
	}
	return nil
}

func (v linkView) companions(anchor *pb.Program) []*pb.Program {
	found := slices.DeleteFunc(v.doc.Companions(fleet.ProgramID(anchor)), func(p *pb.Program) bool {
		return p.GetDeleting() || v.applied[fleet.ProgramID(p)] != nil
	})
	ids := fleet.Set{}
	for id, p := range v.applied {
		if p.GetKeyspace() == anchor.GetKeyspace() && p.GetColocateWith() == anchor.GetName() {
			ids.Add(id)
		}
	}
	for _, id := range ids.Sorted() {
		found = append(found, v.applied[id])
	}
	return found
}
