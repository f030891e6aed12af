package spec

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func parse(t *testing.T, text string) []*Definition {
	t.Helper()
	file, err := Parse("f.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return file.Definitions
}

const cache = `kind: program
name: cache
command: [redis-server, --port, "${SUBLET_PORT}"]
migrate: Fresh
replicas: 2
needs: {cpu: 0.5, memory: 256MiB, ports: 1}
prefer: [member=m1]
ready: {port: 0}
stop: {signal: sigint, grace: 1m30s}
`

func TestSameProgramHoweverItWasSaved(t *testing.T) {
	want := &pb.Definition{
		Program: &pb.Program{Name: "cache", Replicas: new(uint32(2)), Prefer: []string{"member=m1"}},
		Spec: &pb.Spec{
			Command: []string{"redis-server", "--port", "${SUBLET_PORT}"}, Migrate: pb.Migrate_MIGRATE_FRESH,
			Needs: &pb.Needs{CpuMillis: 500, MemoryBytes: 256 << 20, Ports: 1}, Ready: &pb.Ready{Port: new(uint32(0))},
			Stop: &pb.Stop{Signal: "INT", Grace: durationpb.New(90 * time.Second)},
		},
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(cache)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"plain": cache, "crlf": strings.ReplaceAll(cache, "\n", "\r\n"), "bom": "\ufeff" + cache, "utf-16": utf16,
		"empty documents": "%YAML 1.2\n---\n# nothing\n---\n---\n" + cache + "...\n---\n",
		"json": "[{\n\t\"kind\": \"program\", \"name\": \"cache\", \"command\": [\"redis-server\", \"--port\", " +
			"\"${SUBLET_PORT}\"],\n" +
			"\t\"migrate\": \"fresh\", \"replicas\": 2, \"needs\": {\"cpu\": 0.5, \"memory\": \"256MiB\", \"ports\": 1},\n" +
			"\t\"prefer\": \"member=m1\", \"pin\": null, \"ready\": {\"port\": 0}, \"stop\": {\"signal\": \"INT\", \"grace\": " +
			"\"90s\"}\n}]",
	} {
		t.Run(name, func(t *testing.T) {
			defs := parse(t, text)
			if diff := cmp.Diff(want, defs[0].Definition, protocmp.Transform()); diff != "" || len(defs) != 1 {
				t.Errorf("%d definitions; %s", len(defs), diff)
			}
		})
	}
}

func TestBareWordsArriveAsTyped(t *testing.T) {
	words := []string{
		"yes", "no", "on", "True", "null", "~", "010", "0x1F", "1_000", "1.50", "1e3", "+5", ".inf", "2001-02-03", "12:30",
	}
	def := parse(t, "kind: program\nname: x\ncommand: [echo, "+strings.Join(words, ", ")+"]\nenv:\n  A: off\n"+
		"  B: null\n  C:\n  D: 007\n  E: ''")[0]
	if got := def.GetSpec().GetCommand()[1:]; !slices.Equal(got, words) {
		t.Errorf("got %q", got)
	}
	if diff := cmp.Diff(map[string]string{"A": "off", "B": "null", "C": "", "D": "007", "E": ""},
		def.GetSpec().GetEnv()); diff != "" {
		t.Error(diff)
	}
}

func TestAnchorsAndMerges(t *testing.T) {
	defs := parse(t, "- &base {kind: program, name: a, command: &run [sleep, 1]}\n- <<: *base\n  name: b\n  setup: *run\n")
	if b := defs[1]; b.GetProgram().GetName() != "b" || len(b.GetSpec().GetCommand()) != 2 ||
		len(b.GetSpec().GetSetup()) != 2 {
		t.Errorf("got %v", b)
	}
}

func TestTextIsReadAsWritten(t *testing.T) {
	const head = "kind: program\nname: x\ncommand: [a]\n"
	for text, want := range map[string]string{
		head + "env: {X: &a x, Y: *a, Z: &a y, A: *a}": "y",
		head + "env:\n  A: x\ty":                       "x\ty",
		`{"kind": "program", "name": "x", "command": ["a"], "env": {"A": "\ud83d\ude00 \\ud83d\\ude00 \/"}}`: `😀 \ud83d\ude00 /`,
	} {
		if got := parse(t, text)[0].GetSpec().GetEnv()["A"]; got != want {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
}

func TestRefusals(t *testing.T) {
	const head = "kind: program\nname: x\ncommand: [a]\n"
	for text, want := range map[string]string{
		"":                            "f.yaml defines nothing",
		"kind:\u00a0program\nname: x": "no-break space",
		"```yaml\n" + head:            "Markdown fence",
		"kind: task\ncommand: [a]\nmeta:\n " + strings.Repeat("- ", 70) + "x": "f.yaml:4: meta: is nested more than 64 deep",
		"hello":                                  "f.yaml:1: should be keys with values",
		"name: x":                                "f.yaml:1: kind is missing",
		"name: x\nknid: program":                 `f.yaml:2: unknown key "knid"; did you mean "kind"?`,
		"kind: progam":                           `f.yaml:1: kind: there is no kind "progam"; did you mean "program"?`,
		"kind: program\nname: x":                 "f.yaml:1: command: is missing",
		"kind: program\nname: a.b\ncommand: [a]": `f.yaml:2: name: "a.b" is not a valid name`,
		"kind: program\nname: x\ncommand: python serve.py": "f.yaml:3: command: is one line, and must be a list; " +
			"write [python, serve.py]",
		"kind: program\nname: x\ncommand: [a, ${SUBLET_PORT}]": "f.yaml:3: this is not valid YAML",
		"kind: program\nname: x\ncommand: [a, " +
			"'${SUBLET_NAM}']": `f.yaml:3: command: sublet has no variable ${SUBLET_NAM}; did you mean "SUBLET_NAME"?`,
		"kind: program\nname: x\ncommand: ['${SUBLET_PORT}']": "f.yaml:3: command: uses ${SUBLET_PORT}, " +
			"but needs.ports is 0",
		"kind: program\nname: x\ncommand: [ls, *.py]": "f.yaml:3: this is not valid YAML: " +
			"unknown anchor '.py' referenced; YAML reads",
		"kind: program\nname: x\ncommand: [echo, {a: b}]": "f.yaml:3: command: takes one value here",
		head + "name: y":                     "f.yaml:4: this is not valid YAML: mapping key \"name\" already defined",
		head + "replica: 2":                  `f.yaml:4: unknown key "replica"; did you mean "replicas"?`,
		head + "memory: 1GiB":                `f.yaml:4: unknown key "memory"; it belongs under needs`,
		head + "needs:\n  cpu: 1\n  mem: 1G": `f.yaml:6: needs: unknown key "mem"; did you mean "memory"?`,
		head + "needs: {memory: 256}":        `f.yaml:4: needs.memory: "256" has no unit`,
		head + "needs: {memory: 5B}":         "f.yaml:4: needs.memory: 5B is too little",
		head + "needs: {cpu: 500m}":          `f.yaml:4: needs.cpu: "500m" is not a number of cores`,
		head + "needs: {cpu: .nan}":          "is not a number of cores",
		head + "needs: {ports: 8080}":        "it is how many ports, not which",
		head + "needs: 2":                    "f.yaml:4: needs: should be keys with values",
		head + "ready: {port: 6379}":         "f.yaml:4: ready.port: is an index",
		head + "ready: {}":                   "f.yaml:4: ready: takes either a port or a command",
		head + "replicas: -1":                "neither a whole number nor everywhere",
		head + "migrate: stat":               `did you mean "state"?`,
		head + "stop: {signal: TREM}":        `f.yaml:4: stop.signal: no signal "TREM"; did you mean "TERM"?`,
		head + "stop: {grace: 30}":           `f.yaml:4: stop.grace: "30" needs a unit`,
		head + "prefer: [m1]":                `f.yaml:4: prefer: "m1" is not KEY=VALUE`,
		head + "env: {SUBLET_NAME: y}":       "f.yaml:4: env: sublet sets SUBLET_NAME itself",
		head + "env: &e {<<: *e}":            "merges itself",
		head + "priority: 0":                 "from 1 to 1024",
		head + "---\n\n" + head + "pin: a b": "f.yaml:9: pin:",
		"\xff\x00binary":                     "not UTF-8",
		strings.Repeat("[", 1000):            "f.yaml:1: this is not valid YAML",
	} {
		if _, err := Parse("f.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q:\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestExamplesAreValid(t *testing.T) {
	paths, err := filepath.Glob("../../examples/*.yaml")
	if len(paths) == 0 {
		t.Fatal("there are no examples", err)
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		parse(t, string(text))
	}
}

func FuzzParse(f *testing.F) {
	f.Add(cache)
	f.Add("- &a {kind: program, name: a, command: [b]}\n- {<<: [*a], name: !!str c}\n---\n? x\n: |\n y")
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := Parse("f.yaml", []byte(text)); err != nil && !strings.HasPrefix(err.Error(), "f.yaml") {
			t.Errorf("the error does not name the file: %v", err)
		}
	})
}

func TestBracketsInTextAreNotNesting(t *testing.T) {
	script := strings.Repeat(`printf "\033[1m"; `, 2*maxNesting)
	if _, err := Parse("f", []byte("kind: task\ncommand: [sh, -c, '"+script+"']")); err != nil {
		t.Error(err)
	}
}
