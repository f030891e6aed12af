package overlay

import "testing"

func TestAnEditIsBlindToWrapping(t *testing.T) {
	pattern := Replace("", `if a && b { refuse("no room", c) }`, "").pattern()
	for text, want := range map[string]bool{
		`if a && b { refuse("no room", c) }`:                                  true,
		"if a &&\n\tb {\n\trefuse(\n\t\t\"no \"+\n\t\t\t\"room\", c,\n\t)\n}": true,
		`if a || b { refuse("no room", c) }`:                                  false,
	} {
		if pattern.MatchString(text) != want {
			t.Errorf("%q: want %v", text, want)
		}
	}
}
