// Package units reads and writes the sizes, durations and core lists that people type.
package units

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Binary sizes.
const (
	KiB = 1 << 10
	MiB = 1 << 20
	GiB = 1 << 30
	TiB = 1 << 40
)

const (
	maxSize = 1024 * TiB
	maxCore = 1023
)

var (
	quantity  = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*([A-Za-zµ]*)\s*`)
	sizeUnits = map[string]float64{
		"b": 1,
		"k": KiB, "ki": KiB, "kib": KiB, "kb": 1e3,
		"m": MiB, "mi": MiB, "mib": MiB, "mb": 1e6,
		"g": GiB, "gi": GiB, "gib": GiB, "gb": 1e9,
		"t": TiB, "ti": TiB, "tib": TiB, "tb": 1e12,
	}
)

// ParseSize reads a size such as 512MiB, 8GB or 8G. A single letter is binary.
func ParseSize(text string) (uint64, error) {
	text = strings.TrimSpace(text)
	m := quantity.FindStringSubmatch(text)
	if m == nil || len(m[0]) != len(text) {
		return 0, fmt.Errorf("%q is not a size; write one such as 512MiB or 8GB", text)
	}
	switch m[2] {
	case "":
		return 0, fmt.Errorf("%q has no unit; write %sMiB or %sGiB", text, m[1], m[1])
	case "m":
		// Kubernetes reads this as thousandths of a byte and Docker as mebibytes.
		return 0, fmt.Errorf("%q is ambiguous, since m also means milli; write %sMiB", text, m[1])
	}
	unit, ok := sizeUnits[strings.ToLower(m[2])]
	if !ok {
		return 0, fmt.Errorf("%q has an unknown unit; use KiB, MiB, GiB, TiB, KB, MB, GB or TB", text)
	}
	n, err := strconv.ParseFloat(m[1], 64)
	if err != nil || n*unit > maxSize {
		return 0, fmt.Errorf("%q is too large; the most is %s", text, Size(maxSize))
	}
	return uint64(math.Round(n * unit)), nil
}

// Size writes a size for people, to one decimal.
func Size(n uint64) string {
	value, unit := float64(n), "B"
	for _, next := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if value < 1024 {
			break
		}
		value, unit = value/1024, next
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + unit
}

// Cores writes thousandths of a core as a decimal.
func Cores(millis uint32) string { return strconv.FormatFloat(float64(millis)/1000, 'f', -1, 64) }

// ParseCPUs reads a list of cores such as 0-3,8 and returns it sorted.
func ParseCPUs(text string) ([]int, error) {
	var cpus []int
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(strings.TrimSpace(part), "-")
		if !isRange {
			to = from
		}
		lo, errLo := strconv.Atoi(from)
		hi, errHi := strconv.Atoi(to)
		if errLo != nil || errHi != nil || lo > hi || hi > maxCore {
			return nil, fmt.Errorf("%q is not a list of cores; write one such as 0-3 or 0,2", text)
		}
		for cpu := lo; cpu <= hi; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	slices.Sort(cpus)
	return slices.Compact(cpus), nil
}

// CPUs writes a sorted list of cores in the form that ParseCPUs reads.
func CPUs(cpus []int) string {
	var parts []string
	for i := 0; i < len(cpus); i++ {
		part := strconv.Itoa(cpus[i])
		first := i
		for i+1 < len(cpus) && cpus[i+1] == cpus[i]+1 {
			i++
		}
		if i > first {
			part += "-" + strconv.Itoa(cpus[i])
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ",")
}

// Count writes "1 member" or "2 members".
func Count[N ~int | ~uint32](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
