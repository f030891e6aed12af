package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/suggest"
)

// What a task may wait for another to do.
const (
	AfterOK     = "ok"
	AfterStart  = "start"
	AfterAny    = "any"
	AfterFailed = "failed"
)

// SplitAfter reads an entry of after: NAME, or a condition and NAME with a colon between them.
func SplitAfter(entry string) (condition, name string) {
	if condition, name, ok := strings.Cut(entry, ":"); ok {
		return strings.ToLower(strings.TrimSpace(condition)), strings.TrimSpace(name)
	}
	return AfterOK, entry
}

func checkAfter(entry string) error {
	condition, name := SplitAfter(entry)
	var err error
	if known := []string{AfterOK, AfterStart, AfterAny, AfterFailed}; !slices.Contains(known, condition) {
		err = fmt.Errorf("there is no condition %.40q; %s", condition, suggest.Hint(condition, "conditions", known))
	}
	return cmp.Or(err, CheckName(name))
}
