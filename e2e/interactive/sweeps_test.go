//go:build linux

package interactive

import (
	"regexp"
	"strings"
)

func sweepAGrid(u user) {
	u.Write("project/metrics.json", `{"stale": 1}`)
	u.Write("project/trial.sh", `echo "[$1] $seed"
		[ "$SUBLET_INDEX.$SUBLET_ATTEMPT" != 3.1 ] || exit 4
		echo "{\"loss\": 0.$((9 - SUBLET_INDEX)), \"note\": \"=1+1\"}" >metrics.json`)
	contains(u.t, u.sh(`! sublet run --name g --memory 200MiB --grid 'lr=0.1,a  $(b)' --grid seed=1-2 \
		-- sh -c 'sh trial.sh {lr}'`), "g/2| [a  $(b)] 1\n", "g used: peak memory", "(asked for 200MiB)")
	table := regexp.MustCompile(`,\d+,m\d,`).ReplaceAllString(u.Run("results", "g/1-3", "--csv", "--sort", "loss"), ",")
	if want := "index,lr,seed,state,run_ms,member,loss,note\n2,a  $(b),1,succeed,0.7,'=1+1\n" +
		"1,0.1,2,succeed,0.8,'=1+1\n3,a  $(b),2,failed,,\n"; table != want {
		u.t.Errorf("the table is\n%swant\n%s", table, want)
	}
	contains(u.t, u.sh("sublet retry g/3; sublet wait g; sublet results g/3 --json"), `"seed": "2"`, `"loss": 0.6`)
	if logs := u.Run("logs", "g/0-1"); strings.Count(logs, "\n") != 2 || strings.Contains(logs, "$(b)") {
		u.t.Errorf("the output of two trials is\n%s", logs)
	}
	contains(u.t, u.sh(`sublet run -d --name s --array 0-2 -- sleep 600; sublet cancel s/1; sublet pause s/2
		sublet results s --csv; sublet cancel s`), "\n1,canceled,", "\n2,paused,")
}

func giveStepsTheirOwn(u user) {
	u.Apply(`{kind: task, name: p, env: {A: task, B: task}, time: 1h, steps: [
		{name: prepare, command: [sh, -c, 'echo $A $B'], env: {B: step}, needs: {memory: 100MiB}},
		{name: train, command: [sh, -c, 'echo $A $B; sleep 600'], time: 1s}]}`)
	contains(u.t, u.sh("! sublet wait p; sublet logs p"), "task step\n", "(asked for 100MiB)", "step train")
	u.Write("project/venvs.yaml", `{kind: task, name: v, ship: ., steps: [
		{command: [sh, -c, 'python -c "import own; print(own.name)"'], environment: ../tools},
		{command: [sh, -c, 'echo "then ${VIRTUAL_ENV:-none}"']}]}`)
	contains(u.t, u.sh(`python3 -m venv --without-pip ../tools
		echo 'name = "from its own"' >$(echo ../tools/lib/*/site-packages)/own.py
		sublet apply -f venvs.yaml; sublet wait v; sublet logs v`), "from its own\n", "then none\n")
	contains(u.t, u.sh(`! sublet apply -f - <<<'{kind: task, steps: [{command: [a]}, {command: [b], needs: {gpus: 1}}]}'`),
		"no member could take")
}
