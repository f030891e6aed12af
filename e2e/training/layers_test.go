//go:build linux

package training

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/environment"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// How a test's work is to move.
const live, bySignal = pb.How_HOW_PROCESS, pb.How_HOW_STATE

// newUser returns a confined user of two members. No guest sees the user's directory, which is closed and in /tmp.
func newUser(t *testing.T, how pb.How, agentFlags ...string) run {
	t.Parallel()
	r := run{t: t, admin: harness.New(t)}
	if how == live {
		harness.NeedCRIU(t)
	} else {
		r.admin.WithoutCRIU()
	}
	r.admin.Up(0, harness.Calm...)
	for _, name := range []string{"m1", "m2"} {
		r.admin.Serve(append([]string{"serve", "agent", "--name", name}, agentFlags...)...)
	}
	r.ann = r.admin.User("ann")
	r.ann.Patience = 3 * time.Minute
	r.ann.InProject("testdata")
	t.Cleanup(func() {
		if stdout, stderr, _ := r.ann.Try("logs", "train"); t.Failed() {
			t.Log(stdout, stderr)
		}
	})
	return r
}

// shell runs a script on the user's machine, in their directory.
func (r run) shell(script string) {
	r.t.Helper()
	cmd := exec.CommandContext(r.t.Context(), "sh", "-ec", script)
	cmd.Dir, cmd.Env = r.ann.Dir, append(os.Environ(), "CONDA="+filepath.Dir(torch))
	if output, err := cmd.CombinedOutput(); err != nil {
		r.t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

func (r run) activate(variable, dir string) {
	r.ann.Env = []string{
		variable + "=" + r.ann.Path(dir), "PATH=" + r.ann.Path(dir) + "/bin:" + os.Getenv("PATH"), "OF_THE_SHELL=stays",
	}
}

// across submits a task, moves it once it has printed ready, and checks all that it has printed when it ends.
func (r run) across(ready string, args []string, want ...string) {
	r.t.Helper()
	r.ann.Run(slices.Concat([]string{"run", "--detach", "--name", "train"}, args)...)
	r.ann.Await(ready, func() bool {
		task, err := r.ann.Client().Progress(r.t.Context(), "train")
		if r.ann.Must(err); task.GetSummary().GetEnded() {
			r.t.Fatal(task.GetSummary().GetError())
		}
		return strings.Contains(r.stdout(), ready)
	})
	from := r.ann.AwaitRunning("train/0", "").GetMember()
	r.admin.Run("drain", from)
	r.ann.Run("wait", "train")
	r.admin.Run("uncordon", from)
	moves := r.admin.Moves()
	if len(moves) != 1 || moves[0].GetState() != pb.MoveState_MOVE_STATE_DONE {
		r.t.Errorf("its moves were %v", moves)
	}
	r.has(r.stdout(), want...)
}

func (r run) has(text string, parts ...string) {
	r.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			r.t.Errorf("%q lacks %q", text, part)
		}
	}
}

func (r run) fails(want string, args ...string) {
	r.t.Helper()
	_, stderr, code := r.ann.Try(args...)
	if r.has(stderr, want); code == 0 {
		r.t.Errorf("%v succeeded", args)
	}
}

const untilMoved = `import os, signal, ssl, sys, tool
print("tool", tool.version, sorted(os.listdir(tool.__path__[0])), sys.prefix, flush=True)
if os.path.exists("saved"):
    print("resumed")
else:
    signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").write("yes"), sys.exit(143)))
    print("ready", flush=True)
    signal.pause()
`

func TestScriptFromAVirtualEnvironmentWithAnEditableInstall(t *testing.T) {
	needTorch(t)
	r := newUser(t, bySignal)
	r.ann.Write("project/script.py", untilMoved)
	for name, text := range map[string]string{
		"pyproject.toml": "[project]\nname = 'tool'\nversion = '1'\n", ".gitignore": "_version.py\n.env\n__pycache__\n",
		"tool/__init__.py": "from ._version import version", "tool/_version.py": "version = 7", "tool/.env": "KEY=stays",
	} {
		r.ann.Write("source/"+name, text)
	}
	// No index is at hand, so the pip and setuptools of PyTorch's environment make the editable install.
	r.shell(`/usr/bin/python3 -m venv --without-pip project/.venv
		"$CONDA/bin/python" -m pip install --quiet --no-index --no-build-isolation --prefix made --editable source
		cp -r made/lib/*/site-packages/* project/.venv/lib/*/site-packages`)
	r.across("ready", []string{"--", "python", "-B", "script.py"},
		"tool 7 ['__init__.py', '_version.py'] "+r.ann.Path("project/.venv"), "resumed")
}

const changesItsEnvironment = `import os, sys, time, tool
if os.path.exists("began"):
    sys.exit(print("began again"))
open("began", "w").close()
if sys.argv[1] == "remove":
    os.remove(tool.__file__)
print("ready", flush=True)
time.sleep(600)
`

func TestOnlyAGuestThatHasLeftItsEnvironmentAloneMovesLive(t *testing.T) {
	t.Parallel()
	for action, how := range map[string]pb.How{"import": live, "remove": bySignal} {
		t.Run(action, func(t *testing.T) {
			r := newUser(t, live)
			r.ann.Write("project/script.py", changesItsEnvironment)
			r.shell(`/usr/bin/python3 -m venv --without-pip project/.venv
				cd project/.venv/lib/*/site-packages; touch tool.py`)
			r.ann.Run("run", "--detach", "--name", "train", "--", "python", "script.py", action)
			r.ann.Await("ready", func() bool { return strings.Contains(r.stdout(), "ready") })
			// In its first second a subtask is stopped, and not moved.
			r.ann.AwaitOutput("it moves live", "why", "train")
			r.admin.Run("drain", r.ann.AwaitRunning("train/0", "").GetMember())
			r.ann.Await("the move", func() bool {
				moves := r.admin.Moves()
				return len(moves) > 0 && moves[0].GetState() == pb.MoveState_MOVE_STATE_DONE
			})
			move := r.admin.Moves()[0]
			if move.GetHow() != how {
				t.Errorf("its move was %v", move)
			}
			if how == bySignal {
				r.has(move.GetOutcome(), "tool.py in its environment")
				r.ann.Run("wait", "train")
				r.has(r.stdout(), "began again")
			}
		})
	}
}

func TestCommandInAnImageFromARegistry(t *testing.T) {
	var closed atomic.Bool
	open := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if user, password, _ := req.BasicAuth(); closed.Load() && user+" "+password != "ann open-sesame" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		open.ServeHTTP(w, req)
	}))
	t.Cleanup(server.Close)
	address := strings.TrimPrefix(server.URL, "http://")
	r := newUser(t, bySignal, "--share-port", strings.TrimPrefix(address, "127.0.0.1:"))
	r.shell(`mkdir -p root/app; printf '#!/bin/sh\necho entered; exec "$@"\n' > root/app/enter; chmod +x root/app/enter
		cp --parents -L /bin/sh /bin/sleep $(ldd /bin/sh /bin/sleep | grep -o '/[^ ]*\.so[^ ]*' | sort -u) root
		tar -C root -cf root.tar .`)
	push := func(tag string) (digest string) {
		layer, err := tarball.LayerFromFile(r.ann.Path("root.tar"))
		r.ann.Must(err)
		image, err := mutate.AppendLayers(empty.Image, layer)
		r.ann.Must(err)
		image, err = mutate.Config(image, v1.Config{
			Env: []string{"TAG=" + tag}, WorkingDir: "/app", Entrypoint: []string{"./enter"},
			Cmd: []string{"sh", "-c", "echo $TAG in $PWD"},
		})
		r.ann.Must(err)
		ref, err := name.ParseReference(address + "/tool:" + tag)
		r.ann.Must(err)
		r.ann.Must(remote.Write(ref, image))
		hash, err := image.Digest()
		r.ann.Must(err)
		return hash.String()
	}
	digest, _ := push("public"), push("private")
	r.across("ready", []string{"--image", address + "/tool:public", "--", "sh", "-c", `test -e /usr || echo $TAG alone
		if test -f saved; then echo resumed; exit; fi
		trap 'echo yes > saved; exit 143' TERM; echo ready; while sleep 0.1; do :; done`},
		"entered\npublic alone\n", "resumed")
	r.has(r.ann.Run("show", "train"), "/tool:public@"+digest)

	closed.Store(true)
	private := []string{"run", "--name", "private", "--image", address + "/tool:private"}
	r.fails("--image-secret", private...)
	r.ann.Run("secret", "set", "LOGIN", "--file", r.ann.Write("login", "ann:open-sesame\n"))
	r.has(r.ann.Run(append(private, "--image-secret", "LOGIN")...), "entered\nprivate in /app\n")
	if told := r.ann.Run("show", "private", "--json") + fmt.Sprint(r.admin.Events()); strings.Contains(told, "sesame") {
		t.Errorf("the password is in %s", told)
	}
}

func TestDataByPathAndByName(t *testing.T) {
	r := newUser(t, bySignal)
	r.ann.Write("project/.gitignore", "local\n")
	r.ann.Write("project/local/x", "first")
	r.fails("local is ignored, and so was not shipped; add --data local", "run", "--", "cat", "local/x")
	r.has(r.ann.Run("run", "--data", "local", "--", "cat", "local/x"), "first")

	r.has(r.ann.Run("data", "push", "set", "local"), "set@1 created")
	r.ann.Write("project/local/x", "second")
	r.has(r.ann.Run("data", "push", "set", "local")+r.ann.Run("data", "push", "set", "local"), "@2 created",
		"@2 unchanged")
	r.has(r.ann.Run("run", "--data", "set@1:old", "--data", "set:/new", "--", "cat", "old/x", "/new/x"), "firstsecond")
	r.ann.Run("data", "rm", "set@1")
	r.fails("set has no version 1", "run", "--data", "set@1", "--", "true")
	r.has(r.ann.Run("data", "ls", "--json"), `"version": 2`)
}

func TestDataTooLargeForTheStoreIsServed(t *testing.T) {
	r := newUser(t, bySignal)
	r.admin.SetCap("OBJ_blobs", 8<<20)
	r.shell(`head -c 12000000 /dev/urandom > large; sha256sum < large > sum`)
	sum, args := r.ann.Read("../sum"), []string{"--data", "../large", "--", "sha256sum", "../large"}
	r.fails("has no room in the store", "data", "push", "large", "../large")

	_, stderr, _ := r.ann.Try(slices.Concat([]string{"run", "--detach", "--name", "train", "--on", "m1"}, args)...)
	r.has(stderr, "waits until you run `sublet data serve train`")
	r.ann.AwaitOutput("sublet data serve", "why", "train")
	r.ann.Run("data", "serve", "train")
	r.has(r.stdout(), sum[:64])

	// Nobody serves it now but the member that holds it.
	r.ann.Run(slices.Concat([]string{"run", "--detach", "--name", "second", "--on", "m2"}, args)...)
	r.ann.Run("wait", "second")
	r.has(r.ann.Run("logs", "second"), sum[:64])

	r.shell(`echo more >> large; sha256sum < large > sum`)
	r.has(r.ann.Run(append([]string{"run"}, args...)...), r.ann.Read("../sum")[:64])
}

// No member here is of another architecture, so the test asks for the build as a submission from macOS would.
func TestEnvironmentIsBuiltOnceForEachLockFile(t *testing.T) {
	needTorch(t)
	r := newUser(t, bySignal)
	builds := func(name, lock string) (stamp string) {
		r.ann.Write("project/environment.yml", "dependencies: []\n# "+lock)
		r.ann.Write("project/"+name, "a file that is new")
		build := (&environment.Environment{Kind: environment.Conda}).Build(r.ann.Path("project"))
		shipment, err := r.ann.Client().Ship(t.Context(), r.ann.Path("project"), client.ShipOptions{})
		r.ann.Must(err)
		_, err = r.ann.Client().Apply(t.Context(), []*pb.Definition{{
			Program: &pb.Program{Name: name, Pin: "m1"}, Task: &pb.Task{},
			Spec: &pb.Spec{
				Command: []string{"sh", "-ec", "test -f " + name + `; stat -c %y "$CONDA_PREFIX/conda-meta"`},
				Setup:   build.Setup(nil), SetupInputs: build.Inputs, EntryPoint: build.EntryPoint(),
				Ship: shipment.Manifest, ShipDigest: shipment.Digest, Workdir: shipment.Workdir,
			},
		}}, client.ApplyOptions{})
		r.ann.Must(err)
		r.ann.Run("wait", name)
		stamp, _, _ = r.ann.Try("logs", name)
		return stamp
	}
	if first, second, third := builds("a", "1"), builds("b", "1"), builds("c", "2"); first != second || first == third {
		t.Errorf("the environments were made at %q, %q and %q", first, second, third)
	}
}
