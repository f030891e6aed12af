package mix

import (
	"cmp"
	"maps"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// A yield is worked out in quarters of a card and whole cores. A larger member counts as several of the largest.
	gpuStep, cpuStep         = WholeCard / 4, 1000
	maxGPUSteps, maxCPUSteps = 32, 128
	// maxSizes is how many of the commonest sizes count.
	maxSizes = 128
	// giveUp is the chance that a request which does not fit is the last that a member is offered.
	giveUp = 0.05
	// CPU begins to count as short once work asks for this part of the CPU that there is to each free GPU.
	shortFrom = 0.8
)

// size is a request in steps.
type size struct{ gpu, cpu int }

type sizes struct {
	counts        map[size]float64
	gpu, cpu      float64
	total, nextAt int
}

// observe reports whether enough is new to be worth learning from.
func (s *sizes) observe(needs *pb.Needs, cardBytes uint64, count int) bool {
	gpu, cpu := int(needs.GetGpus())*Thousandths(needs.GetGpuMemoryBytes(), cardBytes), int(needs.GetCpuMillis())
	key, n := size{(gpu + gpuStep - 1) / gpuStep, (cpu + cpuStep/2) / cpuStep}, float64(count)
	s.gpu, s.cpu = s.gpu+n*float64(gpu), s.cpu+n*float64(cpu)
	if key == (size{}) {
		// It takes several of these to use up a step.
		key.cpu, n = 1, n*float64(cpu)/cpuStep
	}
	if s.counts == nil {
		s.counts = map[size]float64{}
	}
	if key.gpu <= maxGPUSteps && key.cpu <= maxCPUSteps {
		s.counts[key] += n
	}
	if s.total += count; s.total > forgetAfter {
		s.gpu, s.cpu, s.total, s.nextAt = s.gpu/2, s.cpu/2, s.total/2, 0
		for key := range s.counts {
			s.counts[key] /= 2
		}
	}
	if s.total < s.nextAt {
		return false
	}
	s.nextAt = s.total + min(s.total, learnEvery)
	return true
}

// Shortage is 0 while a fleet with this much free has CPU to spare, and rises to 1 where CPU would run out before GPUs.
func (m *Mix) Shortage(gpu, cpu float64) float64 {
	if m.sizes.gpu == 0 || cpu <= 0 {
		return 0
	}
	asked := m.sizes.cpu / m.sizes.gpu * gpu / cpu
	return min(max((asked-shortFrom)/(1-shortFrom), 0), 1)
}

// Yield says how much of a member's free GPU would come to be used, if it took whatever fitted of the work that comes.
// Unlike an average of CPU to each GPU, it knows that work without a GPU takes CPU too, and that requests have sizes:
// four cores beside a free card are of use to a small GPU request, and safe from a large request for cores alone.
type Yield struct {
	table [maxGPUSteps + 2][maxCPUSteps + 2]float64
	// cpuPerByte turns memory into the CPU that usually goes with it, or is 0 if that is unknown.
	cpuPerByte float64
}

// Yield returns the one for the work seen so far.
func (m *Mix) Yield() *Yield {
	if m.yield != nil {
		return m.yield
	}
	m.yield = &Yield{}
	if m.gpuPerByte > 0 && m.gpuPerCPU > 0 {
		m.yield.cpuPerByte = m.gpuPerByte / m.gpuPerCPU
	}
	seen := m.sizes.counts
	common := slices.SortedFunc(maps.Keys(seen), func(a, b size) int {
		return cmp.Or(cmp.Compare(seen[b], seen[a]), cmp.Compare(a.gpu, b.gpu), cmp.Compare(a.cpu, b.cpu))
	})
	common = common[:min(len(common), maxSizes)]
	counts := make([]float64, len(common))
	for i, s := range common {
		counts[i] = seen[s]
	}
	m.yield.fill(common, counts)
	return m.yield
}

// fill works upwards, since taking any request leaves a member with less.
func (y *Yield) fill(requests []size, counts []float64) {
	for gpu := 1; gpu <= maxGPUSteps; gpu++ {
		for cpu := range maxCPUSteps + 1 {
			var used, chances float64
			for i, r := range requests {
				if r.gpu > gpu || r.cpu > cpu {
					chances += giveUp * counts[i]
					continue
				}
				used += counts[i] * (float64(r.gpu*gpuStep) + y.table[gpu-r.gpu][cpu-r.cpu])
				chances += counts[i]
			}
			if used > 0 {
				y.table[gpu][cpu] = used / chances
			}
		}
	}
}

// Of gives the yield of what a member has free, in thousandths of a card.
func (y *Yield) Of(gpu, cpu, memory float64) float64 {
	if y.cpuPerByte > 0 {
		cpu = min(cpu, memory*y.cpuPerByte)
	}
	gpu, cpu = max(gpu, 0)/gpuStep, max(cpu, 0)/cpuStep
	parts := max(1, gpu/maxGPUSteps, cpu/maxCPUSteps)
	row, column := int(gpu/parts), int(cpu/parts)
	along := func(low, high, part float64) float64 { return low + (high-low)*part }
	in := func(row int) float64 {
		return along(y.table[row][column], y.table[row][column+1], cpu/parts-float64(column))
	}
	return parts * along(in(row), in(row+1), gpu/parts-float64(row))
}
