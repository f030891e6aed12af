//go:build linux

package keeper

import (
	"bytes"
	"cmp"
	"slices"
)

const blank = "***"

// mask blanks secrets out of one stream of output, however its writes divide them.
type mask struct {
	values [][]byte
	// held is the end of the output so far, which may turn out to be the start of a value.
	held []byte
}

// newMask leaves out values so short that ordinary output is full of them.
func newMask(values [][]byte) *mask {
	m := &mask{}
	for _, value := range values {
		if value = bytes.TrimSpace(value); len(value) > len(blank) {
			m.values = append(m.values, value)
		}
	}
	slices.SortFunc(m.values, func(a, b []byte) int { return cmp.Compare(len(b), len(a)) })
	return m
}

// pass returns what may be shown now.
func (m *mask) pass(data []byte, last bool) []byte {
	if len(m.values) == 0 {
		return data
	}
	data = slices.Concat(m.held, data)
	for _, value := range m.values {
		data = bytes.ReplaceAll(data, value, []byte(blank))
	}
	shown := max(0, len(data)-len(m.values[0])+1)
	begins := func(value []byte) bool { return bytes.HasPrefix(value, data[shown:]) }
	for shown < len(data) && (last || !slices.ContainsFunc(m.values, begins)) {
		shown++
	}
	m.held = data[shown:]
	return data[:shown]
}
