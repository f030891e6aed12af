//go:build linux

package e2e

import (
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestASetupNeverGoesStaleAndRepeatsOnlyForItsInputs(t *testing.T) {
	admin := calmFleet(t, 1)
	for name, f := range map[string]*harness.Fleet{"own": admin, "confined": admin.User("ann")} {
		// The local environment is not shipped, and must not get mixed up with the setup's.
		dir := project(f, map[string]string{".gitignore": "env\n", "env/local": "", "version": "A", "code": "1"})
		const setup = `cp version "$HOME/installed"; mkdir env; printf '#!/bin/sh\ncat %s/$1' "$PWD" >env/tool; ` +
			`chmod +x env/tool; if test -e extra; then echo + >>"$HOME/installed"; fi; echo installing`
		const command = `echo $(cat "$HOME/installed") $(env/tool code) $(ls env)`
		for _, step := range []struct {
			file, content, want string
			repeats             bool
		}{
			{"version", "A", "A 1", true}, {"version", "B", "B 1", true}, {"version", "A", "A 1", false},
			{"code", "2", "A 2", false}, {"extra", "", "A+ 2", true},
		} {
			f.Write("project/"+step.file, step.content)
			stdout, stderr, _ := f.Try("run", "--setup", setup, "--", "sh", "-c", command)
			if stdout != step.want+" tool\n" || strings.Contains(stderr, "installing\n") != step.repeats {
				t.Errorf("%s in %s, %+v: got %q and:\n%s", name, dir, step, stdout, stderr)
			}
		}

		// A program keeps its own install while others are made beside it.
		f.Run("apply", "-f", f.Write("stay.yaml", `{kind: program, name: `+name+`, ship: project,
  setup: 'cp version "$HOME/installed"', command: [sleep, "600"]}`))
		f.AwaitRunning(name, "")
		f.Write("project/version", "C")
		equal(t, name, f.Run("run", "--setup", setup, "--", "sh", "-c", command), "C+ 2 tool\n")
		equal(t, name+"'s program", f.Run("exec", name, "--", "sh", "-c", `cat "$HOME/installed"`), "A")

		f.Run("run", "--", "sh", "-c", `mkdir -p "$HOME/.cache/pip"; echo wheel >"$HOME/.cache/pip/kept"`)
		equal(t, name+"'s downloads", f.Run("run", "--setup", `cp "$PIP_CACHE_DIR/kept" .`, "--", "cat", "kept"), "wheel\n")
	}
}

func TestSubtasksHandOnTheirCopyOfLargeData(t *testing.T) {
	f := calmFleet(t, 1)
	project(f, map[string]string{"data": string(noise(17 << 20)), "small": "as shipped\n"})
	// Each lasts until its directory has been made durable, as any but the briefest does.
	const command = `until test -e "$SUBLET_HOST_DIR/../directory.json"; do sleep 0.05; done; stat -c %z data; cat small; echo x >small`
	output := f.Run("run", "--array", "1-4%1", "--", "sh", "-c", command)
	copies := map[string]bool{}
	for line := range strings.Lines(output) {
		_, text, _ := strings.Cut(line, "| ")
		copies[text] = true
	}
	if delete(copies, "as shipped\n"); len(copies) > 2 || strings.Count(output, "as shipped") != 4 {
		t.Errorf("%d copies were made:\n%s", len(copies), output)
	}
}
