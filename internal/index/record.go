package index

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// An index file is a line of JSON, a hash of the rest, the number of files, their stamps and the manifest.
// It only saves time, so one that cannot be read counts as none.

// keptFiles is how many files of a directory of indexes are kept.
const keptFiles = 128

type head struct {
	Summary
	// Fingerprint is empty if a file could since have changed without its stamp.
	Fingerprint string
}

// record has a stamp for each regular file of the manifest, which is zero if it proves nothing.
type record struct {
	manifest *pb.Manifest
	stamps   []stamp
}

// version is a file as it once was.
type version struct {
	name  string
	stamp stamp
}

func (r record) chunks() map[version][]*pb.Chunk {
	chunks, stamps := make(map[version][]*pb.Chunk, len(r.stamps)), r.stamps
	for _, e := range r.manifest.GetEntries() {
		if e.GetKind() == regular && len(stamps) > 0 {
			chunks[version{string(e.GetPath()), stamps[0]}], stamps = e.GetChunks(), stamps[1:]
		}
	}
	return chunks
}

func readHead(file string) (h head) {
	f, err := os.Open(file)
	if err != nil {
		return head{}
	}
	defer f.Close()
	if line, err := bufio.NewReader(f).ReadSlice('\n'); err != nil || json.Unmarshal(line, &h) != nil {
		return head{}
	}
	_ = os.Chtimes(file, time.Time{}, time.Now()) // Then it is only trimmed sooner.
	return h
}

func readRecord(file string) record {
	data, _ := os.ReadFile(file) // Then it is too short.
	_, data, _ = bytes.Cut(data, []byte("\n"))
	const hashBytes = len(content.Hash{})
	if len(data) < hashBytes+4 || content.Sum(data[hashBytes:]) != content.Hash(data) {
		return record{}
	}
	data = data[hashBytes:]
	r := record{&pb.Manifest{}, make([]stamp, min(binary.LittleEndian.Uint32(data), content.MaxEntries))}
	n, err := binary.Decode(data[4:], binary.LittleEndian, r.stamps)
	if err != nil || proto.Unmarshal(data[4+n:], r.manifest) != nil {
		return record{}
	}
	return r
}

func write(file string, h head, r record) error {
	line, _ := json.Marshal(h) // Strings and numbers always can be.
	body, err := binary.Append(binary.LittleEndian.AppendUint32(nil, uint32(len(r.stamps))), binary.LittleEndian, r.stamps)
	if err == nil {
		body, err = proto.MarshalOptions{}.MarshalAppend(body, r.manifest)
	}
	if err != nil {
		return err
	}
	hash := content.Sum(body)
	return Keep(file, slices.Concat(line, []byte("\n"), hash[:], body))
}

// Keep writes a file into a directory of indexes, and removes those that have gone unused for longest.
func Keep(file string, data []byte) error {
	dir := filepath.Dir(file)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = home.WriteFile(file, data)
	}
	if err != nil {
		return fmt.Errorf("cannot keep an index: %w", err)
	}
	entries, _ := os.ReadDir(dir) // Then the next one trims it.
	used := map[string]time.Time{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			used[entry.Name()] = info.ModTime()
		}
	}
	slices.SortFunc(entries, func(a, b os.DirEntry) int { return used[b.Name()].Compare(used[a.Name()]) })
	for _, entry := range entries[min(len(entries), keptFiles):] {
		_ = os.RemoveAll(filepath.Join(dir, entry.Name())) // The same.
	}
	return nil
}
