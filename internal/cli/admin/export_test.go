package admin

import (
	"encoding/csv"
	"slices"
	"strings"
	"testing"
)

func TestTextStaysTextInASheet(t *testing.T) {
	var text strings.Builder
	out := &csvTable{out: &text, titles: "a,b,c,d,e,f,g,h"}
	if err := out.row([]string{"=1+1", "+1", "-1", "@x", "\t=1", "a,\"b\"\n=c", "1.5", ""}); err != nil {
		t.Fatal(err)
	}
	if err := out.close(); err != nil {
		t.Fatal(err)
	}
	rows, err := csv.NewReader(strings.NewReader(text.String())).ReadAll()
	if want := []string{"'=1+1", "'+1", "'-1", "'@x", "' =1", `a,"b" =c`, "1.5", ""}; err != nil || len(rows) != 2 ||
		!slices.Equal(rows[1], want) {
		t.Errorf("got %q (%v), want %q", rows, err, want)
	}
}
