package spec

import (
	"strings"
	"testing"
)

func TestAPluginsMistakesNameTheirLines(t *testing.T) {
	for text, want := range map[string]string{
		"":                            "p.yaml is empty",
		"precedence: 1":               "p.yaml:1: name is missing",
		"name: p":                     "it has no rules",
		"name: p\nprecednc: 1":        `p.yaml:2: unknown key "precednc"; did you mean "precedence"?`,
		"name: p\nrefuse: [gpus > 1]": "p.yaml:2: refuse.1: should be keys with values",
		"name: p\n---\nname: q":       "p.yaml:3: the file should hold a plugin",
		"name: p\nrefuse:\n- when: !started\n  why: no":  "put quotes around",
		"name: p\nrefuse:\n- when: ! started\n  why: no": "put quotes around",
		"name: p\nprecedence: gpus > 0 ? 1.0 : 0.0":      "put quotes around",
	} {
		if _, err := ParsePlugin("p.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, and not %s", text, err, want)
		}
	}
}

func TestAPluginsDataBecomesJSON(t *testing.T) {
	for text, want := range map[string]string{
		"{}":                                 `{}`,
		"a: [1, 2.5, true, no, ~, '7', 010]": `{"a":[1,2.5,true,"no",null,"7","010"]}`,
		"ann: 2031-05-15\n7: {x: 1}":         `{"7":{"x":1},"ann":"2031-05-15T00:00:00Z"}`,
		`{"ann": "2031-05-15"}`:              `{"ann":"2031-05-15"}`,
		"a: .inf":                            "no such number",
		"a: &a [*a]":                         "holds itself",
		"ann,2\nbob,3":                       "should be keys with values",
		"[{a: 1}, {b: 2}]":                   "not a list",
	} {
		data, err := ParsePluginData("d.yaml", []byte(text))
		if string(data) != want && (err == nil || want[0] == '{' || !strings.Contains(err.Error(), want)) {
			t.Errorf("%q gives %s, %v, and not %s", text, data, err, want)
		}
	}
}
