package content

import (
	"bytes"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/definition"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// nameMax is the longest name that common file systems take.
const nameMax = 255

// Overlay returns a working directory with a new shipment laid over it. Only what differs between the two shipments
// is touched, and nothing that the guest has made or changed: such names are returned as kept, and the shipped version
// goes beside each, with a suffix. A file that is no longer shipped goes, unless the guest has changed it.
// Either shipment may be nil.
func Overlay(working, before, after *pb.Manifest) (merged *pb.Manifest, kept []string) {
	have, old, next := list(working), list(before), list(after)
	result, own := maps.Clone(have), ownNames(have, old)
	for _, name := range slices.Sorted(maps.Keys(next)) {
		e := next.content(name)
		if name == rootPath || sameContent(e, old.content(name)) || own[name] && sameBytes(e, old.content(name)) {
			continue
		}
		at := inTheWay(name, own, have, next)
		if at == "" {
			result.place(name, name, next)
			if stale := beside(name); have[stale] != nil && next[stale] == nil && sameContent(have[stale],
				old.content(name)) {
				delete(result, stale)
			}
			continue
		}
		result.place(beside(at)+strings.TrimPrefix(name, at), name, next)
		kept = append(kept, at)
	}
	children := map[string]int{}
	for name := range result {
		children[path.Dir(name)]++
	}
	// Children sort after their parents, so going backwards empties a directory before judging it.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(old))) {
		if next[name] == nil && children[name] == 0 && have[name] != nil && sameContent(have.content(name),
			old.content(name)) {
			delete(result, name)
			children[path.Dir(name)]--
		}
	}
	// A further name for a file that was replaced or removed keeps what it held.
	for name, e := range result {
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK && result.content(name) != have.content(name) {
			result[name] = renamed(have.content(name), name)
		}
	}
	slices.Sort(kept)
	return result.manifest(), slices.Compact(kept)
}

// ownNames are those that a guest has made or changed, and the directories that hold them.
func ownNames(have, shipped listing) map[string]bool {
	own := map[string]bool{}
	for name := range have {
		if e := have.content(name); e.GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY && !sameBytes(e,
			shipped.content(name)) {
			for ; name != rootPath && !own[name]; name = path.Dir(name) {
				own[name] = true
			}
		}
	}
	return own
}

// inTheWay returns what the guest would lose to a shipped name: that name, a file where its directory goes, or "".
func inTheWay(name string, own map[string]bool, have, next listing) string {
	for ; name != rootPath; name = path.Dir(name) {
		if own[name] && !sameBytes(have.content(name), next.content(name)) {
			return name
		}
	}
	return ""
}

func beside(name string) string {
	dir, base := path.Split(name)
	return dir + base[:min(len(base), nameMax-len(definition.NewSuffix))] + definition.NewSuffix
}

// place copies an entry to a path of the same depth, with any directories that it lacks there.
func (l listing) place(to, name string, from listing) {
	l[to] = renamed(from.content(name), to)
	for l[path.Dir(to)].GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY {
		to, name = path.Dir(to), path.Dir(name)
		l[to] = renamed(from[name], to)
	}
}

// sameBytes overlooks modes, so that a script which a setup has made executable still counts as shipped.
func sameBytes(a, b *pb.Entry) bool {
	return a.GetKind() == b.GetKind() && a.GetSize() == b.GetSize() && bytes.Equal(a.GetTarget(), b.GetTarget()) &&
		sameChunks(a.GetChunks(), b.GetChunks())
}

// Outlasting returns what remains of a try's output once its code has changed from before to after, either of which
// may be nil. Files that have changed are left to the new code. Of one that both have added, the later stays: a
// checkpoint that was brought back and shipped may be older than the try's own.
func Outlasting(output, before, after *pb.Manifest) *pb.Manifest {
	made, old, next := list(output), list(before), list(after)
	result := listing{}
	for name := range made {
		e, was, now := made.content(name), old.content(name), next.content(name)
		switch isDir := e.GetKind() == pb.EntryKind_ENTRY_KIND_DIRECTORY; {
		case isDir && (now == nil || now.GetKind() == e.GetKind()):
		case sameContent(e, was):
			// A snapshot that stands in for the output holds the old code too.
			continue
		case now != nil && !sameContent(now, was) && (was != nil || now.GetModifiedNs() >= e.GetModifiedNs()):
			continue
		}
		result[name] = renamed(e, name)
	}
	return result.manifest()
}

// Edited lists the files that have been changed, added or removed since a shipment, but for those that are as made
// has them.
func Edited(shipped, now, made *pb.Manifest) (names []string) {
	old, have, brought := list(shipped), list(now), list(made)
	all := maps.Clone(old)
	maps.Copy(all, have)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		e := have.content(name)
		output := brought[name] != nil && (old[name] == nil || sameBytes(e, brought.content(name)))
		if all[name].GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY && !sameContent(e, old.content(name)) && !output {
			names = append(names, name)
		}
	}
	return names
}
