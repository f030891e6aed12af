//go:build linux

package slurm

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// pipeline has a job read what another made, though git ignores that. Text stays text, and credentials stay here.
func pipeline(u user) {
	u.Write("project/.gitignore", "*.txt\n")
	u.Write("project/private.txt", "")
	u.Write("project/first.sh", "#!/bin/bash\n# caf\xe9\n"+
		`printf '%s\n' "$@" "$WORD" "${MY_TOKEN-none}" "$(printenv UNMENTIONED)" '${SUBLET_NOTHING}' >first.txt`+"\n")
	u.shell(`python3 -m venv --without-pip ../venv
		echo 'word = "imported"' >"$(echo ../venv/lib/*/site-packages)/mine.py"`)
	u.awaitEnd(u.shell(`export WORD='$(exit); it'\''s' MY_TOKEN=secret UNMENTIONED=1
		first=$(sbatch --parsable first.sh '${SUBLET_INDEX}' '"; *')
		. ../venv/bin/activate
		sbatch --parsable -d afterok:$first -o second.log \
			--wrap 'cat *.txt; ls *.txt; python -c "import mine; print(mine.word)"'`,
	), "COMPLETED")
	const want = "${SUBLET_INDEX}\n\"; *\n$(exit); it's\nnone\n\n${SUBLET_NOTHING}\nfirst.txt\nimported\n"
	if got := u.Read("second.log"); got != want {
		u.t.Errorf("the second job printed:\n%s", got)
	}
}

// edits has each job find the directory as it was at its submission, with what the job before it has made since.
func edits(u user) {
	u.shell(`for word in one two; do
			echo $word | tee config >only-$word
			id=$(sbatch --parsable ${id:+-d afterok:$id} -o $word.log --wrap "cat config only-*; echo made >only-made
				if [ $word = one ]; then mkdir empty; else ls -d empty; head -1 one.log; fi")
		done
		echo three | tee config >only-three
		rm only-one
		sublet wait slurm-$id`)
	u.expect("cat one.log; echo; cat two.log", "one\none\n\ntwo\nmade\none\ntwo\nempty\none")
}

// requeue has a job ask for that of itself, and of another.
func requeue(u user) {
	u.Write("project/job.sh", `#!/bin/bash
#SBATCH --signal=B:USR1@59 --time=1 -o job.log
[ -z "$SLURM_RESTART_COUNT" ] || { cat saved; exit 249; }
scontrol requeue 99999 || echo refused
sbatch job.sh || echo refused
trap 'echo kept >saved; scontrol requeue $SLURM_JOB_ID' USR1
sleep 600 & wait
`)
	id := u.shell("sbatch --parsable job.sh")
	u.awaitEnd(id, "FAILED")
	u.expect("sacct -XnP -o exitcode -j "+id, "249:0")
	u.expect("cat job.log", "scontrol: error: .* only name that job.*\nrefused\nsbatch: error: .*credentials.*\n"+
		"refused\n.*kept")
	u.expect("sbatch -o job.log/x job.sh 2>&1 || true", "sbatch: error: cannot write the log .*")
	u.expect("echo piped | srun cat", "piped")
	u.expect("srun -n 2 -l sh -c 'echo $SLURM_LOCALID' | sort", "0: 0\n1: 1")

	id = u.shell(`sbatch --parsable --mem=20M -o memory.log \
		--wrap 'x=$(head -c 90000000 /dev/zero | tr \\0 x); sleep 600'`)
	u.awaitEnd(id, "OUT_OF_MEMORY")
	u.expect("cat memory.log", ".*sublet: on m., slurm-"+id+" was killed.*memory.*")
}

// detached has output and files come back once each, though the process that brings them is killed.
func detached(u user) {
	u.shell(`sublet run --detach --return --name job -- sh -c \
		'echo one; until [ -e enough ]; do sleep 0.1; done; echo two >&2; echo made >file'`)
	u.Await("the first line to be on record", func() bool {
		orders, _ := os.ReadFile(filepath.Join(u.Home, "returns", "detached.job.json"))
		return strings.Contains(string(orders), `":4}`)
	})
	u.expect("cat job.out", "one")
	u.killReturns()
	u.finish("job")
	u.expect("sublet wait job; cat job.out file", "job: ok\none\ntwo\nmade")

	u.Write("project/array.sh", "#!/bin/sh\n#SBATCH --array=4-5 --time=5\nsrun echo $SLURM_ARRAY_TASK_ID | tee index\n")
	u.expect(`chmod -x array.sh; name=$(sublet run -d --return array.sh); sublet wait $name >&2
		cat ${name}_?.out sublet-out/$name/?/index`,
		"4\n5\n4\n5")
}

// killReturns ends the background process of this user's home.
func (u user) killReturns() {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		command, _ := os.ReadFile(path)
		if string(command) != "sublet\x00returns\x00" {
			continue
		}
		environ, _ := os.ReadFile(filepath.Dir(path) + "/environ")
		if strings.Contains(string(environ), "SUBLET_HOME="+u.Home+"\x00") {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			u.Must(syscall.Kill(pid, syscall.SIGKILL))
			u.Await("it to end", func() bool { return !harness.Alive(pid) })
			return
		}
	}
	u.t.Fatal("no process brings files back")
}

func TestJobsRunInPlaceAsTheirUnixAccount(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only an agent that is root can take Unix accounts")
	}
	t.Parallel()
	admin := harness.New(t)
	share, beside := admin.Path("share"), admin.Path("beside")
	admin.Up(1, harness.Calm...)
	ann := newUser(t, admin, "ann", "", "--unix-account", "nobody")
	bob, eve := newUser(t, admin, "bob", ""), newUser(t, admin, "eve", "", "--unix-account", "root")
	admin.Write("share/ann/input", "private\n")
	admin.Write("share/bob/input", "bob's\n")
	admin.Write("beside/file", "not shared\n")
	ann.shell(fmt.Sprintf("chmod 700 %s/* %s; chown -R nobody %[1]s/ann %[2]s", share, beside))
	admin.Serve("serve", "agent", "--name", "lab", "--unix-accounts", "--share", share+":rw")

	ann.expect(fmt.Sprintf(`cd %s/ann
		sbatch -QW -o job.log --wrap 'cat input >copy; pwd; cat ../bob/input %s/file; true'
		cat copy job.log; stat -c %%U:%%g copy job.log; sacct -XnP -o nodelist
		sublet run --in-place -- cat copy`, share, beside),
		"private\n"+share+"/ann\n.*Permission denied\n.*No such file or directory\n"+
			"nobody:65534\nnobody:65534\nlab\nprivate")
	for _, other := range []user{bob, eve} {
		other.expect("sublet run --on lab -- cat "+share+"/ann/input 2>&1 || true", ".*Permission denied.*")
	}
	bob.expect("cd "+share+"/ann; sublet run --in-place -- true 2>&1 || true", ".*does not let this user write to.*")
	bob.expect("sublet invite user bob --unix-account nobody 2>&1 || true", ".*admin.*")
}
