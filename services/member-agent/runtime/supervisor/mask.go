//go:build linux

package supervisor

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"net/url"
	"slices"
	"strings"
)

const (
	blank = "***"
	// A shell joins a value's lines and a logger prefixes them, so those long enough to be telling are masked by
	// themselves too.
	tellingLine, maxLines = 16, 256
	// Fewer characters than this would turn up by chance in output that is base64 for other reasons.
	tellingBase64 = 8
)

// mask blanks secrets out of one stream of output, however its writes divide them and however they overlap.
type mask struct {
	values [][]byte
	// held is the end of the output so far, which may turn out to be the start of a value.
	// Its first covered bytes are known to end one.
	held    []byte
	covered int
	// blanking says that the byte before held was part of a value.
	blanking bool
}

// newMask leaves out values so short that ordinary output is full of them.
func newMask(values [][]byte) *mask {
	var whole, lines [][]byte
	for _, value := range values {
		if value = bytes.TrimSpace(value); len(value) > len(blank) {
			whole = append(whole, value)
		}
		for line := range bytes.Lines(value) {
			if line = bytes.TrimSpace(line); len(line) >= tellingLine && len(line) < len(value) && len(lines) < maxLines {
				lines = append(lines, line)
			}
		}
	}
	return &mask{values: append(whole, lines...)}
}

// withEncodings adds the forms that values take in URLs, JSON and base64, as when a tool prints its requests.
// A terminal's mask goes without, since each form holds back the echo of a key that it starts with.
func withEncodings(values [][]byte) [][]byte {
	all := slices.Clone(values)
	for _, value := range values {
		text := string(bytes.TrimSpace(value))
		if len(text) <= len(blank) {
			continue
		}
		var quoted strings.Builder
		encoder := json.NewEncoder(&quoted)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(text) // Any string can be encoded.
		forms := []string{url.QueryEscape(text), url.PathEscape(text), quoted.String()[1 : quoted.Len()-2]}
		// Its base64 depends on how many bytes go before it. The characters at each end also have bits of its neighbours.
		for before := range 3 {
			encoded := base64.RawStdEncoding.EncodeToString(append(make([]byte, before), text...))
			if inner := encoded[(before*8+5)/6 : (before+len(text))*8/6]; len(inner) >= tellingBase64 {
				forms = append(forms, inner)
			}
		}
		slices.Sort(forms)
		for _, form := range slices.Compact(forms) {
			if form != text {
				all = append(all, []byte(form))
			}
		}
	}
	return all
}

// pass returns what may be shown now.
func (m *mask) pass(data []byte, last bool) []byte {
	if len(m.values) == 0 {
		return data
	}
	data = slices.Concat(m.held, data)
	settled := len(data)
	if !last {
		settled = m.firstUnfinished(data)
	}
	ends, shown := m.ends(data), make([]byte, 0, settled)
	for i, b := range data[:settled] {
		m.covered = max(m.covered, ends[i])
		switch {
		case i >= m.covered:
			shown = append(shown, b)
		case !m.blanking:
			shown = append(shown, blank...)
		}
		m.blanking = i < m.covered
	}
	m.held, m.covered = data[settled:], max(0, m.covered-settled)
	return shown
}

// ends gives, for each place in data, the end of the longest value that starts there, or 0.
func (m *mask) ends(data []byte) []int {
	ends := make([]int, len(data))
	for _, value := range m.values {
		for at := 0; ; at++ {
			skip := bytes.Index(data[at:], value)
			if skip < 0 {
				break
			}
			at += skip
			ends[at] = max(ends[at], at+len(value))
		}
	}
	return ends
}

// firstUnfinished returns the first place from which more output could complete a value, or else the end.
func (m *mask) firstUnfinished(data []byte) int {
	first := len(data)
	for _, value := range m.values {
		for at := max(0, len(data)-len(value)+1); at < first; at++ {
			if bytes.HasPrefix(value, data[at:]) {
				first = at
			}
		}
	}
	return first
}
