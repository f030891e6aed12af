package definition

import (
	"fmt"
	"strings"
	"testing"
)

func TestMetricsAreKeptAsWrittenAndBounded(t *testing.T) {
	many := "{"
	for i := range 100 {
		many += fmt.Sprintf(`"k%d": 1, `, i)
	}
	for text, want := range map[string]string{
		"\ufeff" + `{"z": 1e-3, "big": 12345678901234567890, "val": {"ok": true}, "curve": [1], "no": null}`: "z=1e-3 " +
			"big=12345678901234567890 val.ok=true ",
		`{"loss": NaN, "low": -Infinity, "note": "NaN \" NaN"}`: `loss="NaN" low="-Infinity" note="NaN \" NaN" `,
		`{"a": 1, "a": 2}`:  "a=2 ",
		`{"a": 1} {"a": 2}`: "is not one JSON object",
		`[1]`:               "is not one JSON object",
		``:                  "is not one JSON object",
		`{"a": 1, "b": "` + strings.Repeat("x", 300) + `"}`: `a=1 has "b", which is too long`,
		many + `"z": 1}`: "k63=1 has more than 64 keys",
	} {
		metrics, got := ParseMetrics([]byte(text)), ""
		for _, m := range metrics.GetValues() {
			got += m.GetKey() + "=" + m.GetJson() + " "
		}
		if got += metrics.GetProblem(); !strings.Contains(got, want) || strings.HasSuffix(want, " ") && got != want {
			t.Errorf("%.60s gives %q, want %q", text, got, want)
		}
	}
}
