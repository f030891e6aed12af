//go:build linux

package e2e

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// onEachAgent runs a test on two members, under an agent that is root, if the test is, and under one that is not.
func onEachAgent(t *testing.T, test func(t *testing.T, admin *harness.Fleet)) {
	t.Parallel()
	for _, kind := range []string{"as the test", "rootless"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			f := harness.New(t)
			if kind == "rootless" {
				f.Rootless()
			}
			f.Up(2, harness.Calm...)
			test(t, f)
		})
	}
}

// project fills a user's project with files of the account that their commands run as, and returns its path.
func project(f *harness.Fleet, files map[string]string) string {
	f.InProject("")
	for name, content := range files {
		f.Write("project/"+name, content)
	}
	f.Must(exec.CommandContext(context.Background(), "chown", "-R", "--reference", f.Dir, f.Path("project")).Run())
	return f.Path("project")
}

func equal(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func TestWorkSeesItsSubmittersPathOnEveryMember(t *testing.T) {
	onEachAgent(t, func(t *testing.T, admin *harness.Fleet) {
		for name, f := range map[string]*harness.Fleet{"own": admin, "confined": admin.User("ann")} {
			dir := project(f, map[string]string{
				".gitignore": "data\n", "data/set": "", "where": `echo "$1 $PWD $(pwd -P) $HOME" >>seen`,
			})
			file := f.Write("project/sublet.yaml",
				`{kind: program, name: `+name+`, ship: ., migrate: state, setup: sh where setup,
  ready: {command: [sh, -c, "test -e up && sh where check"]},
  command: [sh, -c, "rm -f up; sh where guest; touch up; exec sleep 600"]}`)
			f.Run("apply", "-f", file)
			from := f.AwaitRunning(name, "").GetMember()
			to := map[string]string{"m1": "m2", "m2": "m1"}[from]
			f.Run("move", name, to)
			f.AwaitRunning(name, to)
			var want string
			for _, kind := range []string{"check", "exec", "guest", "setup"} {
				want += kind + " " + dir + " " + dir + " /run/sublet-guest/home\n"
			}
			equal(t, name, f.Run("exec", name, "--", "sh", "-c", "sh where exec; sort -u seen"), want)
			if _, err := os.Stat(dir + "/seen"); err == nil {
				t.Errorf("%s wrote to the original", name)
			}

			f.Must(os.CopyFS(f.Path("clone"), os.DirFS(dir)))
			contains(t, f.Run("apply", "-f", f.Path("clone/sublet.yaml")), "unchanged")
			equal(t, name+" with nothing shipped", f.Run("run", "--no-ship", "--", "pwd"), "/run/sublet-guest/work\n")
		}
	})
}

func TestWhatWasNotShippedStaysReadableToTheOwnersWork(t *testing.T) {
	onEachAgent(t, func(t *testing.T, f *harness.Fleet) {
		dir := project(f, map[string]string{
			".gitignore": "data\nout\n*.log\n", "data/set": "rows\n", "out/model": "old\n", "src/a.log": "first\n",
			"src/a": "", "todo/1": "",
			"job": `set -e
if ! test -e begun; then
	echo new >out/model; echo second >>src/a.log; rm src/a; mv todo begun
	echo waiting; sleep 600
fi
cat "$PWD/data/set" out/model src/a.log; ls . src | xargs`,
		})
		f.Run("run", "--detach", "--name", "job", "--migrate", "state", "--", "sh", "job")
		f.AwaitOutput("waiting", "logs", "job")
		f.Write("project/another-tasks-result", "")
		f.Run("drain", f.AwaitRunning("job", "").GetMember())
		f.AwaitTask("job")
		contains(t, f.Run("logs", "job"), "rows\n", "new\n", "first\n", "second\n", ".: begun data job out src src: a.log\n")
		equal(t, "the originals", f.Read("out/model")+f.Read("src/a.log")+f.Read("src/a")+f.Read("todo/1"), "old\nfirst\n")
		equal(t, "through a service of the member's",
			f.Run("run", "--", "sh", "-c", `echo made >"$SUBLET_HOST_DIR/made"; cat made; pwd`),
			"made\n"+dir+"\n")
	})
}

func TestAGuestsThreadsFitItsCores(t *testing.T) {
	f := calmFleet(t, 1)
	for flags, want := range map[string]string{
		"--cpu 1": "1 1", "--cpu 0.5": "1 1", "--priority 1": " ",
		"--cpu 1 --env OMP_NUM_THREADS=3": "3 ", "--cpu 1 --env MKL_NUM_THREADS=3": "1 3",
	} {
		args := append(strings.Fields("run --no-ship "+flags), "--", "sh", "-c", `echo "$OMP_NUM_THREADS $MKL_NUM_THREADS"`)
		equal(t, flags, f.Run(args...), want+"\n")
	}
}

// The engine is no part of the guest, so it is stood in for by a docker that prints what it would be asked to mount.
func TestAContainerIsGivenTheGuestsDirectoryAndNotTheOriginal(t *testing.T) {
	f := calmFleet(t, 1)
	project(f, map[string]string{"code": ""})
	bin := filepath.Dir(f.Write("bin/docker", "#!/bin/sh\necho \"$*\" | sed \"s|$SUBLET_HOST_DIR|REAL|g\""))
	equal(t, "the arguments", f.Run("run", "--env", "PATH="+bin+":/usr/bin:/bin", "--", "sh", "-c",
		`docker run -v "$PWD:/work" --volume=./a:/a -v /etc:/b --mount "type=bind,src=$PWD/c,dst=/c" image grep -v .`),
		"run -v REAL:/work --volume=REAL/a:/a -v /etc:/b --mount type=bind,src=REAL/c,dst=/c image grep -v .\n")
}

func TestTheOwnersWorkNeedsNoRightToMakeItsPath(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Rootless()
	f.Up(1, harness.Calm...)
	const workdir, script = "/Users of another machine/ann",
		`echo "$(pwd -P) $(grep -c '^Cap[EPA].*:.*[1-9a-f]' /proc/$$/status)"`
	_, err := f.Client().Apply(t.Context(), []*pb.Definition{{
		Program: &pb.Program{Keyspace: "admin", Name: "far"},
		Spec:    &pb.Spec{Workdir: workdir, Command: []string{"sleep", "600"}},
	}}, client.ApplyOptions{})
	f.Must(err)
	f.AwaitRunning("far", "")
	equal(t, "its path and its sets of capabilities",
		f.Run("exec", "far", "--", "sh", "-c", script+" | tee "+f.Path("outside")), workdir+" 0\n")
	equal(t, "what it wrote elsewhere", read(f.Path("outside")), workdir+" 0\n")
}
