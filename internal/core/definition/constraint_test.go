package definition

import (
	"strings"
	"testing"
)

func TestConstraintsThatCannotBeRead(t *testing.T) {
	for text, want := range map[string]string{
		"room":               `"room" where KEY=VALUE should be`,
		"room=a room=b":      `"room" where "and" or "or" should be`,
		"(room=a":            `it ends where ")" should follow`,
		"work(job=x)":        "one of <, = and >",
		"work(job=x) <= 1":   `"=" where a whole number should be`,
		"room=a and":         "it ends where KEY=VALUE should follow",
		"room!=a":            `"room!=a" is not KEY=VALUE`,
		"member(room=a) > -": "a whole number",
	} {
		if _, err := ParseConstraint(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", text, err)
		}
	}
}
