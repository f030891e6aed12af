//go:build linux

// Package layers tests the members' side of layers: the cache, a start before all has arrived, and live moves.
package layers

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/linktest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestMain(m *testing.M) { harness.Main(m) }

// lab is a fleet with a confined user, whose files no guest sees by itself.
type lab struct {
	t          *testing.T
	admin, ann *harness.Fleet
}

func newLab(t *testing.T, members int) lab {
	t.Parallel()
	l := lab{t: t, admin: harness.New(t)}
	l.admin.Up(members, harness.Calm...)
	l.ann = l.admin.User("ann")
	l.ann.InProject("")
	return l
}

// data writes a file of random bytes, and returns its SHA-256.
func (l lab) data(name string, bytes int) (sum string) {
	data := make([]byte, bytes)
	rand.Read(data)
	l.ann.Write(name, string(data))
	return fmt.Sprintf("%x", sha256.Sum256(data))
}

func (l lab) has(text string, parts ...string) {
	l.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			l.t.Errorf("%q lacks %q", text, part)
		}
	}
}

func (l lab) shell(script string) {
	l.t.Helper()
	cmd := exec.CommandContext(l.t.Context(), "sh", "-ec", script)
	cmd.Dir = l.ann.Dir
	if output, err := cmd.CombinedOutput(); err != nil {
		l.t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

// cached lists the paths of a name in a member's layers, such as files/x.
func cached(f *harness.Fleet, member, name string) []string {
	paths, _ := filepath.Glob(filepath.Join(f.Home, "members", member, "layers", "*", name)) // The pattern is sound.
	return paths
}

func (l lab) awaitWhole(member, file string) {
	l.t.Helper()
	l.admin.Await(member+" to hold "+file, func() bool {
		paths := cached(l.admin, member, "files/"+file)
		if len(paths) == 0 {
			return false
		}
		_, err := os.Stat(filepath.Join(paths[0], "../../whole"))
		return err == nil
	})
}

func TestDataIsNoPartOfAMoveOrResult(t *testing.T) {
	l := newLab(t, 2)
	l.ann.Write("project/set/x", "in a set\n")
	l.ann.Write("project/one.csv", "alone\n")
	l.ann.Run("run", "--detach", "--name", "job", "--migrate", "state", "--data", "set", "--data", "one.csv",
		"--setup", "cat set/x > seen", "--", "sh", "-c", `touch set/new one.csv 2>/dev/null && echo wrote
		if test -f saved; then cat seen set/x one.csv > result; exit; fi
		trap 'touch saved; exit 143' TERM; echo ready; while sleep 0.1; do :; done`)
	l.ann.AwaitOutput("^ready", "logs", "job")
	from := l.ann.AwaitRunning("job/0", "").GetMember()
	l.has(l.ann.Run("exec", "job/0", "--", "cat", "one.csv", "set/x"), "alone\nin a set\n")
	l.admin.Run("drain", from)
	l.ann.Run("wait", "job")
	l.ann.Run("get", "job", l.ann.Path("got"))
	got, _ := filepath.Glob(l.ann.Path("got/*/*"))
	if result := l.ann.Read("../got/0/result"); result != "in a set\nin a set\nalone\n" || len(got) != 2 {
		t.Errorf("it gave %v, and its result is %q", got, result)
	}
}

func TestTheCacheIsMendedPreferredAndBounded(t *testing.T) {
	const bytes = 6 << 20
	l := newLab(t, 2)
	sums := map[string]string{}
	read := func(file string, flags ...string) {
		t.Helper()
		if sums[file] == "" {
			sums[file] = l.data("sets/"+file+"/"+file, bytes)
		}
		args := append([]string{"run", "--no-ship", "--data", l.ann.Path("sets/" + file)}, flags...)
		l.has(l.ann.Run(append(args, "--", "sha256sum", l.ann.Path("sets/"+file+"/"+file))...), sums[file])
	}
	read("a", "--on", "m2")
	l.awaitWhole("m2", "a")
	damaged, err := os.OpenFile(cached(l.admin, "m2", "files/a")[0], os.O_WRONLY, 0)
	l.ann.Must(err)
	_, err = damaged.WriteAt([]byte("rot"), bytes/2)
	l.ann.Must(err)
	l.ann.Must(damaged.Close())
	read("a", "--on", "m2")

	// The score also has the real load of each member's core, and the leader has to have heard what m2 holds.
	l.admin.Run("settings", "set", "weight.layers=10")
	reader := "{kind: program, name: reader, data: [" + l.ann.Path("sets/a") + "], command: [sleep, '600']"
	l.ann.Apply(reader + ", require: [room=none]}")
	l.ann.AwaitOutput(`m2 .* -?0\.00 +no`, "why", "reader")
	l.ann.Apply(reader + "}")
	l.ann.AwaitRunning("reader", "m2")
	l.has(l.ann.Run("why", "reader"), "holds its layers", "LAYERS")
	l.ann.Run("delete", "reader")

	l.admin.Run("lend", "m2", "--disk", "16MiB")
	read("b", "--on", "m2")
	read("a", "--on", "m2")
	read("c", "--on", "m2")
	if len(cached(l.admin, "m2", "files/a")) != 1 || len(cached(l.admin, "m2", "files/b")) != 0 {
		t.Errorf("the cache has %v", cached(l.admin, "m2", "files/*"))
	}
	l.data("sets/large/large", 4*bytes)
	l.ann.Run("run", "--detach", "--name", "large", "--no-ship", "--on", "m2", "--data",
		l.ann.Path("sets/large"), "--", "true")
	l.ann.AwaitOutput("m2.* disk|disk of m2", "why", "large")
}

func TestAColdStartOutlastsItsAgentAndItsHolder(t *testing.T) { coldStart(t, harness.Sublet()) }

func TestAnAgentWithoutRootStartsColdToo(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("not every machine lets others open /dev/fuse")
	}
	coldStart(t, "unshare", "--user", "--map-user=1000", "--map-group=1000", harness.Sublet())
}

// coldStart has a guest read a layer while it arrives, at a member whose agent is run by this command.
func coldStart(t *testing.T, sublet ...string) {
	if os.Geteuid() != 0 {
		t.Skip("not every machine lets others open /dev/fuse")
	}
	l := newLab(t, 0)
	holder := l.admin.Agent("holder")
	sum := l.data("set/large", 20<<20)
	l.ann.Write("set/small/first", "first\n")
	l.ann.Run("run", "--no-ship", "--data", l.ann.Path("set"), "--", "sha256sum", l.ann.Path("set/large"))
	l.awaitWhole("holder", "large")

	// The other member gets all through the bus, over a link that would take most of a minute for it.
	far := harness.New(t)
	far.Env = []string{"SUBLET_DIRECT=off"}
	far.Serve("join", strings.TrimSpace(l.admin.Run("invite", "member")), "--name", "far", "--owner",
		"admin").End(syscall.SIGINT)
	var link *linktest.Link
	far.Must(home.Home(far.Home).EditSite(func(site *pb.Site) {
		link = linktest.Start(t, site.GetAddresses()[0], 4e6, 0)
		site.Addresses, site.Learnt = []string{link.Address}, nil
	}))
	serve := func() *harness.Process {
		agent := far.Start(sublet[0], slices.Concat(sublet[1:], []string{"serve", "agent", "--name", "far"})...)
		agent.AwaitOutput("(?m)^(ready)")
		return agent
	}
	agent := serve()
	// A member's first guest may wait for a search of the system's files, during which the layer would arrive.
	l.ann.Run("run", "--no-ship", "--on", "far", "--", "true")
	l.ann.Run("run", "--detach", "--name", "cold", "--no-ship", "--on", "far", "--data", l.ann.Path("set"), "--",
		"sh", "-c", `cat "$0/small/first"; sha256sum "$0/large"`, l.ann.Path("set"))
	l.ann.AwaitOutput("first", "logs", "cold")
	agent.Kill()
	holder.Kill()
	if len(cached(far, "far", "whole")) > 0 {
		t.Fatal("it did not start until all had arrived")
	}
	link.SetRate(1e9)
	serve()
	l.ann.Run("wait", "cold")
	if logs := l.ann.Run("logs", "cold"); strings.Count(logs, "first") != 1 || !strings.Contains(logs, sum) {
		t.Errorf("it printed %q", logs)
	}
}

func TestEachKindOfGuestWritesToItsEnvironment(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("not every machine lets others open /dev/fuse")
	}
	l := newLab(t, 1)
	l.admin.Start("unshare", "--user", "--map-user=1000", "--map-group=1000", harness.Sublet(), "serve", "agent",
		"--name", "rootless").AwaitOutput("(?m)^(ready)")
	sum := l.data("env/padding", 20<<20)
	l.shell(`mkdir env/bin env/conda-meta; cp /bin/sh env/bin/own; touch env/conda-meta/history`)
	l.admin.InProject("")
	for _, member := range []string{"m1", "rootless"} {
		for _, user := range []*harness.Fleet{l.admin, l.ann} {
			run := func(flags ...string) string {
				return user.Run(slices.Concat([]string{"run", "--on", member, "--environment", l.ann.Path("env")}, flags, []string{
					"--", "own", "-c", `cd "$CONDA_PREFIX"; sha256sum padding; echo *; touch cache`,
				})...)
			}
			l.has(run("--setup", `touch "$CONDA_PREFIX/installed"`), sum, "bin conda-meta installed padding\n")
			l.has(run(), sum, "bin conda-meta padding\n")
		}
	}
	if _, err := os.Stat(l.ann.Path("env/cache")); err == nil {
		t.Error("a guest has written to the original")
	}
}

// counts has a file of its layer open all along, and reads a line of it at each step.
const counts = `exec 3<"$0"; while read -r line <&3; do echo "step $line"; sleep 0.05; done`

func (l lab) moveLive(args ...string) {
	l.t.Helper()
	l.ann.Run(append([]string{"run", "--detach", "--name", "live", "--migrate", "process", "--on", "m1"}, args...)...)
	steps := func() []string { return strings.Split(strings.TrimSpace(l.ann.Run("logs", "live")), "\n") }
	l.ann.AwaitOutput("step 2", "logs", "live")
	l.ann.Run("unpin", "live")
	for _, to := range []string{"m2", "m1"} {
		l.ann.Run("move", "live", to)
		before := len(steps())
		l.ann.Await("it to carry on", func() bool { return len(steps()) > before+2 })
	}
	for i, step := range steps() {
		if step != fmt.Sprint("step ", i+1) {
			l.t.Fatalf("line %d is %q", i+1, step)
		}
	}
}

func TestALiveProcessMovesWithItsEnvironment(t *testing.T) {
	harness.NeedCRIU(t)
	l := newLab(t, 2)
	// It is large enough to be still arriving at the first dump, and at the first restore.
	l.data("env/padding", 20<<20)
	l.shell(`mkdir env/bin env/conda-meta; cp /bin/sh env/bin/own; touch env/conda-meta/history; seq 100000 > lines`)
	l.moveLive("--environment", l.ann.Path("env"), "--data", l.ann.Path("lines"), "--", "own", "-c", counts,
		l.ann.Path("lines"))
}

func TestALiveProcessMovesWithItsImage(t *testing.T) {
	harness.NeedCRIU(t)
	l := newLab(t, 2)
	l.shell(`mkdir root; seq 100000 > root/lines
		cp --parents -L /bin/sh /bin/sleep $(ldd /bin/sh /bin/sleep | grep -o '/[^ ]*\.so[^ ]*' | sort -u) root
		tar -C root -cf root.tar .`)
	layer, err := tarball.LayerFromFile(l.ann.Path("root.tar"))
	l.ann.Must(err)
	image, err := mutate.AppendLayers(empty.Image, layer)
	l.ann.Must(err)
	l.ann.Must(tarball.WriteToFile(l.ann.Path("image.tar"), name.MustParseReference("tool"), image))
	l.moveLive("--image", l.ann.Path("image.tar"), "--", "sh", "-c", counts, "/lines")
}

func TestWhatHasWrittenIntoItsEnvironmentGetsItsStopSignal(t *testing.T) {
	harness.NeedCRIU(t)
	l := newLab(t, 2)
	l.shell(`mkdir -p env/bin env/conda-meta; touch env/conda-meta/history`)
	l.ann.Run("run", "--detach", "--name", "job", "--on", "m1", "--environment", l.ann.Path("env"), "--", "sh", "-c",
		`until [ -e go ]; do sleep 0.05; done; echo x > "$0/installed"; echo ready; exec sleep 600`, l.ann.Path("env"))
	l.ann.AwaitOutput("it moves live", "why", "job")
	l.ann.Run("exec", "job", "--", "touch", "go")
	l.ann.AwaitOutput("ready", "logs", "job")
	l.ann.Run("unpin", "job")
	_, warning, _ := l.ann.Try("move", "job", "m2")
	l.has(warning, "it has changed "+l.ann.Path("env/installed"))
}
