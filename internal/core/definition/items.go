package definition

import (
	"bytes"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
)

// ParseItems reads a step's list: one subtask a line, with blank lines left out.
func ParseItems(text []byte) (items []string, err error) {
	if len(text) > MaxItemsBytes {
		return nil, fmt.Errorf("the list is over %s; list files, not their content", units.Size(MaxItemsBytes))
	}
	number := 0
	for line := range strings.Lines(string(bytes.TrimPrefix(text, []byte("\ufeff")))) {
		number++
		switch line = strings.TrimRight(line, "\r\n"); {
		case strings.TrimSpace(line) == "":
			continue
		case len(line) > maxItemBytes:
			return nil, fmt.Errorf("line %d is over %s, which is too long for a variable; name a file instead",
				number, units.Size(maxItemBytes))
		case !utf8.ValidString(line) || strings.ContainsRune(line, 0):
			return nil, fmt.Errorf("line %d is not UTF-8 text", number)
		case len(items) == fleet.MaxSubtasks:
			return nil, fmt.Errorf("the list has more than %d lines; have each subtask do several", fleet.MaxSubtasks)
		}
		items = append(items, line)
	}
	return items, nil
}
