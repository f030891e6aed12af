//go:build linux && (amd64 || arm64)

package nvidia

import (
	"cmp"
	"slices"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

func (m *monitor) processes(c *card) ([]gpu.Process, error) {
	ask := func(call func(device, *uint32, *processRoom) nvmlCode) ([]gpu.Process, nvmlCode) {
		entries, code := list(func(count *uint32, first *processRoom) nvmlCode { return call(c.device, count, first) })
		return processesIn(entries), code
	}
	found, computeCode := ask(m.lib.compute)
	drawing, graphicsCode := ask(m.lib.graphics)
	for _, p := range drawing {
		// One with both kinds of context is in both lists, each time with all its memory.
		if i := slices.IndexFunc(found, func(other gpu.Process) bool { return other.PID == p.PID }); i >= 0 {
			found[i].Graphics = found[i].MemoryBytes > 0 && found[i].MemoryBytes <= gpu.DesktopBytes
		} else {
			found = append(found, gpu.Process{PID: p.PID, MemoryBytes: p.MemoryBytes, Graphics: true})
		}
	}
	// A card that cannot say who computes on it must not pass for an empty one.
	return found, cmp.Or(computeCode.err(), graphicsCode.optional())
}

// processesIn reads entries of three words: the process id, its memory, and two ids that are all ones outside MIG mode.
// Drivers 535.43 to 535.86 add a fourth under the same symbol. Only then does the seventh word hold those ids,
// and not a process's.
func processesIn(entries []processRoom) (found []gpu.Process) {
	word, stride := func(i int) uint64 { return entries[i/len(entries[0])][i%len(entries[0])] }, 3
	if len(entries) > 1 && word(6) == notAvailable {
		stride = 4
	}
	for i := range entries {
		p := gpu.Process{PID: int(uint32(word(i * stride))), MemoryBytes: word(i*stride + 1)}
		if p.MemoryBytes == notAvailable {
			p.MemoryBytes = 0
		}
		found = append(found, p)
	}
	return found
}
