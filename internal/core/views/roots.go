package views

import (
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const rootsPerPage = 5000

// Roots lists the stored manifests that must be kept. The list is made for the first page, and the rest are cut from
// it: whatever the document has come to refer to since was uploaded lately, which keeps it too.
func (s *Views) Roots(after string) *pb.RootPage {
	if after == "" || s.roots == nil {
		s.roots = s.findRoots()
	}
	start, found := slices.BinarySearch(s.roots, after)
	if found {
		start++
	}
	list := &pb.RootPage{Manifests: s.roots[start:min(start+rootsPerPage, len(s.roots))]}
	if start+rootsPerPage < len(s.roots) {
		list.Next = s.roots[start+rootsPerPage-1]
	} else {
		s.roots = nil
	}
	return list
}

func (s *Views) findRoots() []string {
	roots := fleet.Set{}
	keep := func(keyspace string, manifests ...string) {
		for _, manifest := range manifests {
			if manifest != "" {
				roots.Add(fleet.Qualify(keyspace, manifest))
			}
		}
	}
	for _, spec := range s.Doc.Specs.All() {
		keep(spec.GetKeyspace(), append(fleet.LayerManifests(spec), spec.GetShip())...)
	}
	for _, set := range s.Doc.DataSets.All() {
		for _, version := range set.GetVersions() {
			keep(set.GetKeyspace(), version.GetLayer().GetManifest())
		}
	}
	for _, pool := range s.Doc.Pools.All() {
		keep(pool.GetWork().GetKeyspace(), append(fleet.LayerManifests(pool.GetSpec()), pool.GetSpec().GetShip())...)
	}
	for _, p := range s.Doc.Placements.All() {
		keep(p.GetKeyspace(), p.GetDirectory().GetFromManifest(), p.GetDirectory().GetFromImage(),
			p.GetDirectory().GetShipped())
		for _, snapshot := range p.GetSnapshots() {
			keep(p.GetKeyspace(), snapshot.GetManifest(), snapshot.GetImage(), snapshot.GetShipped(), snapshot.GetChanges())
		}
		for _, i := range p.GetInterruptions() {
			keep(p.GetKeyspace(), i.GetOutput())
		}
	}
	for _, g := range s.Doc.Groups.All() {
		keep(g.GetKeyspace(), g.GetCheckpoint())
	}
	for _, move := range s.Doc.Moves.All() {
		for _, l := range move.GetLegs() {
			keep(move.GetKeyspace(), l.GetSource().GetFromManifest(), l.GetSource().GetShipped(),
				l.GetTarget().GetFromManifest(), l.GetTarget().GetShipped())
		}
	}
	for _, t := range s.Doc.Tasks.All() {
		keep(t.GetWork().GetKeyspace(), t.GetItems(), s.Doc.Recipe(t).GetSpec().GetShip())
		keep(t.GetWork().GetKeyspace(), s.Doc.Recipe(t).GetEarlierShips()...)
		keep(t.GetWork().GetKeyspace(), fleet.LayerManifests(s.Doc.Recipe(t).GetSpec())...)
		for _, step := range s.Doc.Recipe(t).GetSteps() {
			keep(t.GetWork().GetKeyspace(), step.GetEach().GetManifest())
			keep(t.GetWork().GetKeyspace(), fleet.LayerManifests(step.GetEnvironment())...)
		}
	}
	for _, page := range s.Doc.Results.All() {
		for _, result := range page.GetResults() {
			keep(page.GetKeyspace(), fleet.ManifestsOf(result)...)
		}
	}
	return roots.Sorted()
}
