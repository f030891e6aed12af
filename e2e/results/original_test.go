//go:build linux

package results

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// byAbsolutePaths waits to be let go on, and for its directory to be at its path. It then writes its result there.
const byAbsolutePaths = `trap 'echo saved >"$PWD/state"; exit' TERM
echo started
until [ -e "$1" ] && [ "$PWD" -ef . ] && [ "$(/bin/pwd)" = "$PWD" ]; do sleep 0.2 & wait; done
echo $SUBLET_ATTEMPT $(ls) >"$PWD/draft" && mv draft "$PWD/result"`

func TestWorkOutlastsTheDirectoryThatItWasShippedFrom(t *testing.T) {
	t.Parallel()
	rename := func(dir string) error { return os.Rename(dir, dir+".old") }
	changes := map[string]struct {
		change func(dir string) error
		flags  []string
		result string
	}{
		"renamed":        {rename, nil, "1 job unshipped"},
		"parent-renamed": {func(dir string) error { return rename(filepath.Dir(dir)) }, nil, "1 job unshipped"},
		// Work with a layer has its view built by a first process.
		"replaced": {
			func(dir string) error { return errors.Join(rename(dir), os.Mkdir(dir, 0o777), os.Chmod(dir, 0o777)) },
			[]string{"--data", "job:/data/job"}, "1 job unshipped",
		},
		"deleted": {os.RemoveAll, nil, "2 job state"},
	}
	for _, agent := range []string{"as the test", "rootless"} {
		t.Run(agent, func(t *testing.T) {
			t.Parallel()
			f := harness.New(t)
			if agent == "rootless" {
				f.Rootless()
			}
			f.Up(1, harness.Calm...)
			f.InProject("")
			original := func(name string) string { return filepath.Join(name, "parent", "code") }
			for name := range changes {
				f.Write(original(name)+"/job", byAbsolutePaths)
				f.Write(original(name)+"/.gitignore", "unshipped\n")
				f.Write(original(name)+"/unshipped", "")
				f.Must(exec.CommandContext(t.Context(), "chown", "-R", "--reference", f.Dir, f.Path(name), f.Path("project")).Run())
			}
			for name, c := range changes {
				run := f.Command(append(append([]string{"run", "--detach", "--name", name, "--cpu", "0.1", "--migrate", "state"},
					c.flags...), "--", "sh", "job", f.Path("project/go"))...)
				run.Dir = f.Path(original(name))
				if said, err := run.CombinedOutput(); err != nil {
					t.Fatalf("%v: %s", err, said)
				}
			}
			for name, c := range changes {
				f.AwaitOutput("started", "logs", name)
				f.Must(c.change(f.Path(original(name))))
			}
			f.Write("project/go", "")
			for name, c := range changes {
				f.AwaitTask(name)
				f.Run("get", name, name)
				want(t, f, map[string]string{name + "/0/result": c.result + "\n"})
				if _, err := os.Stat(f.Path(original(name) + "/result")); err == nil {
					t.Errorf("%s wrote to the real directory", name)
				}
			}
			if _, err := os.Stat(f.Path(original("renamed"))); err == nil {
				t.Error("the directory that was renamed has come back")
			}
		})
	}
}
