package spec

import (
	"fmt"
	"strings"
	"testing"
)

func TestGrids(t *testing.T) {
	for grid, want := range map[string]string{
		`{lr: [0.10, 1e-3, no], seed: 1-3}`:  `lr["0.10" "1e-3" "no"] seed["1" "2" "3"]`,
		`{d: ["1-2", 08-10, -1]}`:            `d["1-2" "08" "09" "10" "-1"]`,
		`['w="64,64", "" ,a b', 'n = 1..2']`: `w["64,64" "" "a b"] n["1" "2"]`,
		`{seed: 3-1}`:                        "runs backwards",
		`{seed: "1,,2"}`:                     "a value is empty",
		`{lr: 0.1,0.01}`:                     "a value is missing",
		`{seed: []}`:                         "seed has no values",
		`{}`:                                 "has no keys",
		`{batch-size: 1}`:                    "not a variable's name",
		`[a=1, a=2]`:                         "given twice",
		`{a: 1-999, b: 1-999}`:               "more than 32 keys or 100000 combinations",
		`{rates: 1}`:                         "did you mean {rates}?",
	} {
		var got []string
		file, err := Parse("f", []byte("{kind: task, command: [x, '{rate}'], grid: "+grid+"}"))
		if err != nil {
			got = []string{err.Error()}
		} else {
			for _, axis := range file.Definitions[0].GetRecipe().GetSteps()[0].GetGrid() {
				got = append(got, fmt.Sprintf("%s%q", axis.GetKey(), axis.GetValues()))
			}
		}
		if !strings.Contains(strings.Join(got, " "), want) {
			t.Errorf("%s gives %s, want %s", grid, got, want)
		}
	}
}
