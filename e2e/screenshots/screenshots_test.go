//go:build linux

// Package screenshots takes a picture of every page of the dashboard, for people to look at.
// `make screenshots` runs it. The fleet is real, but for its cards and GitHub.
package screenshots

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/browser"
	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/gputest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var out = flag.String("out", ".", "the directory to write to")

func TestMain(m *testing.M) { harness.Main(m) }

type lab struct {
	*harness.Fleet
	t        *testing.T
	tab      *browser.Tab
	address  string
	hubPort  string
	machines map[string]*gputest.Machine
	agents   map[string]*harness.Process
	users    map[string]*harness.Fleet
}

var looks = []struct {
	name, scheme  string
	width, height int64
}{{"light", "light", 1440, 800}, {"dark", "dark", 1440, 800}, {"phone", "light", 390, 800}}

// shoot also checks the one thing that needs no eye.
func (l *lab) shoot(name, path, awaited string) {
	l.tab.Load(l.address + path)
	l.tab.Await(awaited)
	for _, look := range looks {
		l.tab.Look(look.width, look.height, look.scheme)
		l.tab.Screenshot(filepath.Join(*out, name+"-"+look.name+".png"))
		if browser.Eval[bool](l.tab, "document.documentElement.scrollWidth > innerWidth") {
			l.t.Errorf("%s is wider than a window of %d", path, look.width)
		}
	}
}

func (l *lab) lend(name, owner string, cards ...gputest.Card) {
	m := gputest.New(l.t, cards...)
	l.Env = m.Env()
	l.machines[name], l.agents[name] =
		m, l.Serve("serve", "agent", "--name", name, "--owner", owner, "--share", harness.Bin, "--share", m.Root+":rw",
			"--share-port", l.hubPort)
	l.Env = nil
}

const training = `(for i in $(seq 999); do echo "epoch $i  loss $((9000 / (i + 9)))e-3  lr 3e-4"; sleep 3; done) & exec "$@"`

func (l *lab) train(user, name string, mib int, flags ...string) {
	args := append([]string{
		"run", "--detach", "--no-ship", "--name", name, "--gpus", "1", "--cpu", "0.01", "--time", "2h", "--migrate", "state",
	}, flags...)
	l.users[user].Run(append(args, "--", "sh", "-c", training, "train", harness.Guest(), "-tick", "1s", "-gpu-dir",
		l.machines["atlas"].Root, "-gpu", fmt.Sprint(mib))...)
}

func (l *lab) awaitTraining(user, name string) *pb.PlacementView {
	return l.users[user].AwaitRunning(name, "")
}

func (l *lab) ownerReturns(to *pb.PlacementView) {
	l.machines[to.GetMember()].Put(gputest.Process{
		PID: l.Start("sleep", "3600").PID(), Card: int(to.GetGpus()[0]), MiB: 9000, Busy: true,
	})
}

func (l *lab) addPool(hub *github.Server) {
	_, err := l.Client().SetSecret(l.t.Context(), "TOKEN", []byte(github.Token))
	l.Must(err)
	for name, repository := range map[string]string{"ci": "lab/code", "nightly": "lab/gone"} {
		l.Apply(fmt.Sprintf("{kind: pool, name: %s, repository: %s, api_url: '%s', labels: [self-hosted, gpu], credential: "+
			"TOKEN, warm: 2, max: 6, command: [%s], needs: {cpu: 0.01}, require: [member=atlas]}",
			name, repository, hub.API, github.Program(l.t)))
	}
	labels := []string{"self-hosted", "gpu"}
	hub.Run("lab/code", "tests", github.Stage{Jobs: 2, Labels: labels}, github.Stage{Jobs: 1, Labels: labels, Held: true})
}

func (l *lab) becomeBusy(hub *github.Server) {
	for _, name := range []string{"ann", "bob", "cho"} {
		l.users[name] = l.User(name)
	}
	a6000, rtx := gputest.Card{Model: "NVIDIA RTX A6000", MiB: 48 << 10},
		gputest.Card{Model: "NVIDIA GeForce RTX 4090", MiB: 24 << 10}
	l.lend("atlas", "admin", gputest.Card{}, gputest.Card{})
	l.lend("birch", "ann", a6000, a6000)
	l.lend("cedar", "bob", rtx, rtx)
	l.lend("delta", "cho", rtx)
	l.lend("ember", "ann", a6000)
	l.lend("fjord", "bob", rtx)
	l.addPool(hub)
	l.train("bob", "finetune", 14000, "--on", "atlas")
	l.train("cho", "diffusion", 11000, "--on", "delta")
	l.awaitTraining("cho", "diffusion")
	l.users["cho"].Run("unpin", "diffusion")
	l.train("ann", "protein-fold", 8000, "--on", "cedar")
	l.train("cho", "ablation", 6000, "--on", "ember")
	l.Apply(`{kind: task, name: sweep, needs: {cpu: 0.01}, on_error: continue, steps: [{name: prepare, command: ['true']},
		{name: search, array: 1-200%3, command: [sh, -c, 'echo "trial $SUBLET_INDEX"; sleep 8; test $SUBLET_INDEX != 2 || { echo diverged >&2; exit 3; }']}, {name: report, command: ['true']}]}`)
	l.Run("run", "--detach", "--no-ship", "--name", "hello", "--cpu", "0.01", "--", "echo", "hello")
	l.ownerReturns(l.awaitTraining("cho", "diffusion"))
	l.AwaitVerdict("mv1")
	l.awaitTraining("cho", "ablation")
	l.train("ann", "pretrain", 20000, "--gpus", "2", "--on", "atlas")
	l.train("bob", "evaluate", 2000, "--after", "finetune")
	l.Run("settings", "set", "owner_for=1h")
	l.ownerReturns(l.awaitTraining("ann", "protein-fold"))
	l.agents["fjord"].Kill()
	l.AwaitOutput(`fjord +down`, "members")
}

func TestEveryPage(t *testing.T) {
	hub := github.Start(t, github.Options{}, "lab/code")
	l := &lab{
		Fleet: harness.New(t), t: t, tab: browser.Open(t), machines: map[string]*gputest.Machine{},
		agents: map[string]*harness.Process{}, users: map[string]*harness.Fleet{},
	}
	l.hubPort = hub.Port()
	l.Must(os.MkdirAll(*out, 0o755))
	l.Serve("up", "--members", "0", "--http", "127.0.0.1:0", "--poll-every", "2s")
	l.Run(append([]string{"settings", "set", "replace=20s"}, harness.Calm...)...)
	link := strings.TrimSpace(l.Run("dashboard"))
	l.address, _, _ = strings.Cut(link, "/#")
	l.shoot("signed-out", "/", "#signedout")
	l.tab.Load(link)
	l.tab.Await("#user", "admin")
	for _, page := range []string{"", "timeline", "work", "moves", "pools", "share", "mine"} {
		l.shoot("empty-"+page, "/"+page, "#page :is(.empty, .panel)")
	}

	l.becomeBusy(hub)
	for _, page := range [][3]string{
		{"work", "/work", "#queue"}, {"ended", "/work?show=ended", "#list"}, {"task", "/work/admin/sweep", "#log i"},
		{"single", "/work/cho/diffusion", "#moves"},
		{"moves", "/moves", "#list"}, {"move", "/moves/mv1", ".waterfall"}, {"pools", "/pools", ".pool table"},
		{"share", "/share", "#tree"},
		{"mine", "/mine", ".terms"}, {"member", "/members/cedar", ".plots svg"}, {"timeline", "/timeline", ".arrow"},
		{"fleet", "/", ".plots svg"},
	} {
		l.shoot(page[0], page[1], page[2])
	}
}
