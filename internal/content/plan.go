package content

import (
	"bytes"
	"path"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// patch is how one file is to be brought up to date.
type patch struct {
	entry *pb.Entry
	// base is the existing file to write into, perhaps under another name; "" starts a new one.
	base string
	// missing are the chunks that the base does not already have in place.
	missing []*pb.Chunk
}

// plan is the difference between a directory and the manifest that it should match.
type plan struct {
	have, want listing
	// kept names stay where they are; every other existing name makes way.
	kept    map[string]bool
	patches []*patch
	// growth is how much more disk the sync will take at its peak.
	growth uint64
}

func makePlan(t *Tree, have, want *pb.Manifest) *plan {
	p := &plan{have: list(have), want: list(want), kept: map[string]bool{rootPath: true}}
	files, taken := t.known(), map[string]bool{}
	for _, e := range want.GetEntries()[1:] {
		name := pathOf(e)
		old := p.have[name]
		same := p.kept[path.Dir(name)] && old.GetKind() == e.GetKind() && bytes.Equal(old.GetTarget(), e.GetTarget())
		if e.GetKind() != pb.EntryKind_ENTRY_KIND_FILE {
			// A hard link is right only while its file stays the same one.
			p.kept[name] = same && (e.GetKind() != pb.EntryKind_ENTRY_KIND_HARD_LINK || p.kept[string(e.GetTarget())])
			continue
		}
		if p.kept[name] = same && old.GetSize() == e.GetSize() && sameChunks(old.GetChunks(), e.GetChunks()); p.kept[name] {
			continue
		}
		job := &patch{entry: e, missing: e.GetChunks()}
		for _, base := range []string{name, p.renamedFrom(t, e)} {
			// Writing into a file with further names would change those too.
			if f := files[base]; f != nil && f.stamp.links == 1 && !taken[base] && (base != name || same) {
				if missing, ok := inPlace(f.chunks, e); ok {
					job.base, job.missing, taken[base], p.kept[name] = base, missing, true, base == name
					break
				}
			}
		}
		p.patches = append(p.patches, job)
		p.growth += Size(e.GetChunks()) - min(Size(e.GetChunks()), Size(p.have[job.base].GetChunks()))
	}
	return p
}

// renamedFrom finds a file that is going away and starts as e does, as when a checkpoint is renamed into place.
func (p *plan) renamedFrom(t *Tree, e *pb.Entry) string {
	if len(e.GetChunks()) == 0 {
		return ""
	}
	if at, ok := t.locate(HashOf(e.GetChunks()[0].GetHash())); ok && p.want[at.path] == nil {
		return at.path
	}
	return ""
}

// inPlace says what must be written to turn a file with the old chunks into e, and whether doing that in place is
// right. It is not if data would be left in a hole, or if the content has mostly shifted:
// writing would destroy what could be copied.
func inPlace(old []*pb.Chunk, e *pb.Entry) (missing []*pb.Chunk, ok bool) {
	byOffset, present := make(map[int64]Hash, len(old)), make(map[Hash]bool, len(old))
	for _, chunk := range old {
		hash := HashOf(chunk.GetHash())
		byOffset[chunk.GetOffset()], present[hash] = hash, true
	}
	var stay, shifted, at int64
	var holes []extent
	for _, chunk := range e.GetChunks() {
		if chunk.GetOffset() > at {
			holes = append(holes, extent{at, chunk.GetOffset()})
		}
		at = end(chunk)
		hash := HashOf(chunk.GetHash())
		if there, ok := byOffset[chunk.GetOffset()]; ok && there == hash {
			stay += int64(chunk.GetSize())
			continue
		}
		if missing = append(missing, chunk); present[hash] {
			shifted += int64(chunk.GetSize())
		}
	}
	if at < e.GetSize() {
		holes = append(holes, extent{at, e.GetSize()})
	}
	for _, chunk := range old {
		for len(holes) > 0 && holes[0].to <= chunk.GetOffset() {
			holes = holes[1:]
		}
		if len(holes) > 0 && holes[0].from < end(chunk) {
			return nil, false
		}
	}
	return missing, stay >= shifted
}

// Size adds up chunks.
func Size(chunks []*pb.Chunk) uint64 {
	var total uint64
	for _, chunk := range chunks {
		total += uint64(chunk.GetSize())
	}
	return total
}
