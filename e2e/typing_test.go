//go:build linux

package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// invited returns a confined user of a fleet of one member, in a project of their own.
func invited(t *testing.T) *harness.Fleet {
	ann := calmFleet(t, 1).User("ann")
	ann.InProject("")
	return ann
}

// shell runs a script that must succeed, with sublet on its PATH, and returns its stdout and stderr together.
func shell(t *testing.T, f *harness.Fleet, script string) string {
	t.Helper()
	p := f.Start("sh", "-ec", "PATH="+harness.Bin+":$PATH\n"+script)
	if p.Wait() != 0 {
		t.Fatalf("%s\nfailed:\n%s", script, p.Output())
	}
	return p.Output()
}

func lacks(t *testing.T, text, part string) {
	t.Helper()
	if strings.Contains(text, part) {
		t.Errorf("want no %q in:\n%s", part, text)
	}
}

func TestAListsLinesStayTextAndComeOutWhole(t *testing.T) {
	ann := invited(t)
	ann.Write("project/items", "\ufeff$(echo ran) \r\nit's \"so\"\t\r\n")
	// Neither finishes its line until the other has begun its own.
	script := `printf '<'; until [ -e "$HOME/$((1 - SUBLET_INDEX))" ]; do touch "$HOME/$SUBLET_INDEX"; sleep 0.1; done
		touch "$HOME/$SUBLET_INDEX"; printf '%s|%s>\n' "${SUBLET_ITEM}" '${SUBLET_ITEM}'`
	stdout := ann.Run("run", "--name", "t", "--cpu", "0.1", "--each", "items", "--", "env", "bash", "-ec", script)
	lines := slices.Sorted(strings.Lines(stdout))
	if want := []string{"t/0| <$(echo ran)|$(echo ran)>\n", "t/1| <it's \"so\"|it's \"so\">\n"}; !slices.Equal(lines,
		want) {
		t.Errorf("it printed %q, want %q", lines, want)
	}

	ann.Write("project/items", "1+1\nexit(0)\n")
	stdout, stderr, _ := ann.Try("run", "--name", "u", "--each", "items", "--", "awk", "BEGIN { print ${SUBLET_ITEM} }")
	contains(t, stdout+stderr, "u/0| 2\n", `u/1| sublet: ${SUBLET_ITEM} is "exit(0)", which would run as code`,
		"1 of 2 ok")
}

func TestSlurmsHabitsWorkOrAreNamed(t *testing.T) {
	ann := invited(t)
	ann.Write("project/job.sh", "#!/bin/sh\n#SBATCH -p gpu -t 5 -J mine\n\nsrun echo ran $SLURM_JOB_NAME\n")
	contains(t, shell(t, ann, "sublet run --job-name j --time 2:00:00 --mem 64M -- sh -e job.sh; sublet show j"),
		"a use for them: --partition=gpu", "ran mine\n", " 2h\n", "64MiB")
	for flag, want := range map[string]string{
		"--array=1:10": "FIRST-LAST", "--array=": "empty", "--time=2:30": "2m30s or 2h30m",
		"--gres=gpu:1": "use --gpus",
	} {
		if _, stderr, code := ann.Try("run", flag, "--", "true"); code != 2 || !strings.Contains(stderr, want) {
			t.Errorf("%s gave %d and %s", flag, code, stderr)
		}
	}

	const warning = "standard input does not reach"
	contains(t, shell(t, ann, "echo rows | sublet run --array 1-2 -- true"), warning)
	contains(t, shell(t, ann, `printf 'a\nb\n' | while read x; do sublet run -q -- echo "got $x"; done`), "got a\n",
		"got b\n")
	lacks(t, shell(t, ann, "mkfifo ../idle; sublet run -- true <>../idle; echo a | sublet run --each - -- true"),
		warning)

	ann.Run("secret", "set", "TOKEN", "--file", ann.Write("token", "\ufeffhunter2\r\n"))
	ann.Run("run", "--secret", "TOKEN", "--", "sh", "-c", `test "$TOKEN" = hunter2`)
}

func TestRetryTellsOfNewCodeAndShipsIt(t *testing.T) {
	ann := invited(t)
	ann.Write("project/config", "old\n")
	ann.Write("project/train.sh", "echo old >>steps; echo tuned >>config; exit 3\n")
	ann.Write("project/gone.sh", "")
	lacks(t, shell(t, ann, "! sublet run --name t -- sh train.sh; sublet retry t; ! sublet wait t"), "has changed")

	ann.Write("project/config", "new\n")
	ann.Write("project/train.sh", "echo saw $(cat config steps) $(ls)\n")
	ann.Must(os.Remove(ann.Path("project/gone.sh")))
	contains(t, shell(t, ann, "sublet retry t; ! sublet wait t"), "has changed since (config, gone.sh, train.sh)",
		"--ship")
	lacks(t, shell(t, ann, "mkdir ../other; cd ../other; sublet retry t; ! sublet wait t"), "has changed")
	contains(t, shell(t, ann, "sublet retry t --ship; sublet wait t; sublet logs t"),
		"new code", "saw new old old old old config steps train.sh\n")
}

func TestAnUpdateKeepsWhatTheServiceChangedAndShowsItsCommit(t *testing.T) {
	ann := invited(t)
	const commit = "git add .; git -c user.name=ann -c user.email=ann@example.com commit -qm m; "
	ann.Write("project/app.yaml", "{kind: program, name: app, command: [sh, run.sh], ship: .}")
	ann.Write("project/run.sh", "echo row >>db; echo $(cat db*); exec sleep 600\n")
	said := shell(t, ann,
		"git init -q .; echo seed >db; ln -s /data/set data; "+commit+"echo new >>notes; sublet apply -f app.yaml")
	contains(t, said, "leads out of the directory", "data -> /data/set")
	contains(t, ann.Run("show", "app"), strings.TrimSpace(shell(t, ann, "git rev-parse HEAD"))+" (dirty")
	ann.AwaitOutput("seed row\n", "logs", "app")

	contains(t, shell(t, ann, commit+"sublet apply -f app.yaml"), "app unchanged")
	contains(t, ann.Run("show", "app"), shell(t, ann, "git rev-parse HEAD"))

	ann.Write("project/db", "reseed\n")
	ann.Run("apply", "-f", "app.yaml")
	ann.AwaitOutput("^seed row\nseed row row reseed\n", "logs", "app")
	for _, command := range [][]string{{"show", "app"}, {"why", "app"}, {"events"}} {
		ann.AwaitOutput(`had changed db, .* db\.sublet-new`, command...)
	}
}

func TestEveryRankOfARetriedGroupGetsTheNewCode(t *testing.T) {
	ann := calmFleet(t, 2).User("ann")
	ann.InProject("")
	ann.Write("project/config", "old\n")
	ann.Write("project/train.sh", "test $RANK = 0 || exec sleep 600; echo tuned >>config; echo saved >ckpt; exit 3\n")
	shell(t, ann, "! sublet run --name t --members 2 -- sh train.sh")
	ann.Write("project/config", "new\n")
	ann.Write("project/train.sh", "echo saw $(cat config ckpt)\n")
	contains(t, shell(t, ann, "sublet retry t --ship; sublet wait t; sublet logs t"), "t/0| saw new saved\n",
		"t/1| saw new saved\n")
}

func TestNewCodeIsRefusedWhileASubtaskRunsTheOld(t *testing.T) {
	ann := invited(t)
	ann.Run("run", "-d", "--name", "t", "--array", "0-1", "--cpu", "0.1", "--on-error", "wait", "--",
		"sh", "-c", "test $SUBLET_INDEX = 0 && exec sleep 600")
	ann.AwaitOutput(`"state": "awaiting`, "show", "t", "--json")
	ann.Write("project/fix", "")
	_, stderr, _ := ann.Try("retry", "t", "--ship")
	contains(t, stderr, "cannot give t new code with 1 subtask under way")
}
