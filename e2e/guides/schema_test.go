//go:build linux

package guides

import (
	"errors"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v4"
)

func validate(t *testing.T, text string) error {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(docs + "sublet.schema.json")
	if err != nil {
		t.Fatal(err)
	}
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document any
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			t.Fatalf("%v:\n%s", err, text)
		}
		if err := schema.Validate(document); err != nil {
			return err
		}
	}
}

func TestTheSchemaTakesTheExamples(t *testing.T) {
	top, _ := filepath.Glob("../../examples/*.yaml") // Only a bad pattern fails.
	nested, _ := filepath.Glob("../../examples/*/*.yaml")
	var texts []string
	for _, path := range slices.Concat(top, nested) {
		texts = append(texts, read(t, path))
	}
	for _, page := range pages() {
		texts = append(texts, all("(?s)```yaml\n(.*?)```", read(t, page))...)
	}
	// The rest are not for apply.
	texts = slices.DeleteFunc(texts, func(text string) bool { return !strings.Contains(text, "kind:") })
	if len(texts) < 8 {
		t.Errorf("only %d examples were found", len(texts))
	}
	for _, text := range texts {
		if err := validate(t, text); err != nil {
			t.Errorf("%v:\n%s", err, text)
		}
	}
}

func TestTheSchemaRefusesSlips(t *testing.T) {
	for _, text := range []string{
		"{name: a}",
		"{kind: job}",
		"{kind: task, comand: [a]}",
		"{kind: task, replicas: 2}",
		"{kind: task, needs: {memory: 8}}",
		"{kind: task, time: 30}",
		"{kind: task, steps: [{needs: {gpu: 1}}]}",
		"{kind: pool, migrate: state}",
		"[{kind: account}, {kind: program, migrate: live}]",
	} {
		if validate(t, text) == nil {
			t.Errorf("it takes %s", text)
		}
	}
}
