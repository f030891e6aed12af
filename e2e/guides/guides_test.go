//go:build linux

// Package guides runs the commands that each guide opens with, and holds the rest of the manual against the program.
package guides

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

var (
	block = regexp.MustCompile("(?s)```(\\w*)\n(.*?)```")
	// A line is a command with what it prints, or a comment that names the machine for the lines after it.
	line = regexp.MustCompile(`(?m)^(?:# On (\w+)|(.+?)(?: +# prints: (.*))?)$`)
	// A reader would run these again if what they show had not happened yet.
	reading = regexp.MustCompile(`^sublet (logs|members|usage|events|pools)\b`)
	serving = regexp.MustCompile(`^sublet (up|join)\b`)
	invite  = regexp.MustCompile(`^sublet invite (\w+)`)
)

var upFlags = " --listen 127.0.0.1:0 --http '' --set " + strings.Join(harness.Calm, " --set ")

// reader follows a guide. Each machine that it names is a home of its own.
type reader struct {
	t     *testing.T
	homes map[string]*harness.Fleet
	dir   string
	// words stand for what a reader would fill in, and extra is added to each file.
	words map[string]string
	extra string
}

func newReader(t *testing.T) *reader {
	t.Parallel()
	r := &reader{
		t: t, homes: map[string]*harness.Fleet{}, words: map[string]string{"lab1.example.org": "127.0.0.1" + upFlags},
	}
	r.dir = r.home("lab1").Path("project")
	r.home("lab1").Must(os.CopyFS(filepath.Join(r.dir, "examples"), os.DirFS("../../examples")))
	return r
}

func (r *reader) home(name string) *harness.Fleet {
	if r.homes[name] == nil {
		f := harness.New(r.t)
		path := strings.Join([]string{harness.Bin, f.Path(".local/bin"), os.Getenv("PATH")}, ":")
		f.Env, r.homes[name] = []string{"PATH=" + path, "HOME=" + f.Dir}, f
		// Others' guests run under other uids, which have to reach the member's directory.
		f.Must(os.Chmod(f.Dir, 0o755))
	}
	return r.homes[name]
}

// invited starts a fleet, and has tokens ready for a user and her machine.
func (r *reader) invited(flags ...string) *reader {
	r.run("lab1", "sublet up --members 2 --share "+harness.Bin+upFlags+strings.Join(flags, ""), "")
	r.run("lab1", "sublet invite user alice", "")
	r.run("lab1", "sublet invite member desk", "")
	return r
}

// follow runs the blocks of a guide's first section.
func (r *reader) follow(guide string) {
	blocks := block.FindAllStringSubmatch(strings.Split(read(r.t, docs+guide+".md"), "\n## ")[1], -1)
	if len(blocks) == 0 {
		r.t.Fatalf("%s.md does not open with commands", guide)
	}
	for _, found := range blocks {
		switch kind, body := found[1], found[2]; kind {
		case "yaml":
			name, _, _ := strings.Cut(strings.TrimPrefix(body, "# "), "\n")
			r.home("lab1").Must(os.WriteFile(filepath.Join(r.dir, name), []byte(body+r.extra), 0o600))
		case "sh":
			machine := ""
			for _, step := range line.FindAllStringSubmatch(body, -1) {
				if step[1] != "" {
					machine = step[1]
				} else {
					r.run(machine, step[2], step[3])
				}
			}
		default:
			r.t.Fatalf("this would go untested:\n%s", found[0])
		}
	}
}

// loggedIn starts a fleet, and logs the reader in as one of its users.
func (r *reader) loggedIn(flags ...string) *reader {
	r.invited(flags...).run("", "sublet login USER_TOKEN", "")
	return r
}

func (r *reader) start(home, command string) *harness.Process {
	return r.home(home).Start("sh", "-c", "cd "+r.dir+" && exec "+command)
}

// run checks that a command succeeds and prints what is shown, in which … is any text.
func (r *reader) run(home, command, shown string) {
	if dir, ok := strings.CutPrefix(command, "cd "); ok {
		r.dir = filepath.Join(r.dir, dir)
		return
	}
	for word, with := range r.words {
		command = strings.ReplaceAll(command, word, with)
	}
	f, pattern := r.home(home), "(?m)^"+strings.ReplaceAll(regexp.QuoteMeta(strings.TrimSpace(shown)), "…", ".*")
	f.Await(fmt.Sprintf("%s to print %q", command, shown), func() bool {
		p := r.start(home, command)
		if serving.MatchString(command) {
			p.AwaitOutput("(?m)^ready")
			return true
		}
		code, printed := p.Wait(), regexp.MustCompile(pattern).MatchString(p.Output())
		if code != 0 || !printed && !reading.MatchString(command) {
			r.t.Fatalf("%s exited with %d, and was to print %q:\n%s", command, code, shown, p.Output())
		}
		if role := invite.FindStringSubmatch(command); role != nil {
			r.words[strings.ToUpper(role[1])+"_TOKEN"] = p.AwaitOutput(`(?m)^(\S+)$`)
		}
		return printed
	})
}

func needPython(t *testing.T) {
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("python3 is not installed; the examples are written for it")
	}
}

func TestGettingStarted(t *testing.T) {
	r := newReader(t)
	r.words["--members 2"] = "--members 2" + upFlags + " --http 127.0.0.1:0"
	r.follow("getting-started")
}

func TestRunningWork(t *testing.T) {
	needPython(t)
	newReader(t).loggedIn().follow("running-work")
}

func TestSlurm(t *testing.T) { newReader(t).loggedIn().follow("slurm") }

func TestLending(t *testing.T) { newReader(t).invited().follow("lending") }

func TestFleet(t *testing.T) { newReader(t).follow("fleet") }

func TestCI(t *testing.T) {
	// The stand-in must outlast the fleet.
	hub := github.Start(t, github.Options{}, "lab/code")
	r := newReader(t).loggedIn(" --share-port " + hub.Port())
	r.home("lab1").Write("project/token.txt", github.Token+"\n")
	r.extra = fmt.Sprintf("api_url: %s\ncommand: [%s]\n", hub.API, github.Program(t))
	// The stand-in is not at GitHub's address, so an admin has to name it first.
	r.home("lab1").Write("project/first.yaml",
		"kind: pool\nname: first\nrepository: lab/code\ncredential: TOKEN\nlabels: [other]\nwarm: 0\n"+r.extra)
	r.run("lab1", "sublet secret set TOKEN --file token.txt", "")
	r.run("lab1", "sublet apply -f first.yaml", "")
	r.follow("ci-runners")
	run := hub.Run("lab/code", "CI", github.Stage{Jobs: 1, Labels: []string{"self-hosted", "lab"}})
	r.home("").Await("the job to be run", func() bool { return hub.Succeeded(run) })
}
