package script

import (
	"os/exec"
	"strings"
	"testing"
)

const item = "${SUBLET_ITEM}"

// run gives the command no variables, as a container would.
func run(t *testing.T, command []string, value string) (string, error) {
	t.Helper()
	args, err := Expand(command, map[string]string{"SUBLET_ITEM": value, "SUBLET_META": value, "SUBLET_INDEX": "7"})
	if err != nil {
		return "", err
	}
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir = t.TempDir()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Errorf("%q: %v: %s", args, err, out)
	}
	return strings.TrimSuffix(string(out), "\n"), nil
}

func TestUsersTextStaysText(t *testing.T) {
	values := []string{"plain", "$(echo ran) `echo ran`; it's \"so\" \\n  * é {x} ${SUBLET_META} ${SUBLET_INDEX} $0 \\"}
	for _, command := range [][]string{
		{"printf", "<%s>", item},
		{"sh", "-c", `printf "<%s>" "$1"`, "sh", item},
		{"sh", "-c", `printf %s "<${SUBLET_ITEM}>"`},
		{"sh", "-c", `printf %s "<${SUBLET_META}>"; test '${SUBLET_INDEX}' = 7`},
		{"/bin/sh", "-ec", `printf %s '<${SUBLET_ITEM}>' # it's ${SUBLET_ITEM}`},
		{"env", "-i", "A=b", "bash", "-euo", "pipefail", "-c", "--", `printf %s $'<${SUBLET_ITEM}\x3e'`},
		{"timeout", "60", "bash", "--noprofile", "-lc", `x=${SUBLET_ITEM}; printf %s "<$(printf %s "$x")>"`},
		{"sh", "-c", "printf %s \"$(printf %s '<${SUBLET_ITEM}>')\""},
		{"sh", "-c", "printf %s \"`printf %s '<${SUBLET_ITEM}>'`\""},
		{"sh", "-c", "cat <<END\n<${SUBLET_ITEM}>\nEND"},
		{"sh", "-c", `bash -c 'printf %s "<${SUBLET_ITEM}>"'`},
		{"sh", "-c", `sh -c "printf %s '<${SUBLET_ITEM}>'"`},
		{"sh", "-c", `trap 'printf %s "<${SUBLET_ITEM}>"' EXIT`},
		{"sh", "-c", `eval "printf %s \"<${SUBLET_ITEM}>\""`},
		{"flock", ".", "-c", `printf %s '<${SUBLET_ITEM}>'`},
		{"flock", ".", "sh", "-c", `printf %s "$1"`, "-c", "<${SUBLET_ITEM}>"},
		{"python3", "-uc", "# it's\nprint('<${SUBLET_ITEM}>')"},
		{"python3", "-W", "ignore", "-c", `print(f"""{'<'}${SUBLET_ITEM}>""")`},
		{"python3", "-c", `import sys; print("<%s>" % sys.argv[2])`, "-c", item},
		{"sh", "-c", `python3 -c 'print("<${SUBLET_ITEM}>")'`},
		{"sh", "-c", `cd . && python3 -c "print('<${SUBLET_ITEM}>')"`},
	} {
		for _, value := range values {
			if got, err := run(t, command, value); got != "<"+value+">" || err != nil {
				t.Errorf("%q printed %q, %v; want %q", command, got, err, value)
			}
		}
	}
}

func TestWhatCannotBeQuotedTakesOnlyPlainValues(t *testing.T) {
	for _, command := range [][]string{
		{"python3", "-c", "print(${SUBLET_ITEM})"},
		{"python3", "-c", "print(r'${SUBLET_ITEM}')"},
		{"python3", "-c", "print(f'{${SUBLET_ITEM}}')"},
		{"perl", "-le", `print "${SUBLET_ITEM}"`},
		{"awk", "-v", "a=b", `BEGIN { print "${SUBLET_ITEM}" }`},
		{"sh", "-c", "python3 - <<END\nprint('${SUBLET_ITEM}')\nEND\n"},
		{"sh", "-c", "cat <<'END'\n${SUBLET_ITEM}\nEND\n"},
		{"sh", "-c", `sh -c ": $PWD; echo ${SUBLET_ITEM}"`},
	} {
		if got, err := run(t, command, "0.5"); got != "0.5" || err != nil {
			t.Errorf("%q printed %q, %v", command, got, err)
		}
		if got, err := run(t, command, `"'; exit(3)`); err == nil || !strings.Contains(err.Error(), "would run as code") {
			t.Errorf("%q printed %q, %v", command, got, err)
		}
	}
}

func TestALineMayStillBeArgumentsOrAWholeCommand(t *testing.T) {
	for want, script := range map[string]string{"[echo][a;][echo][b]": "printf [%s] " + item, "a\nb": item} {
		if got, err := run(t, []string{"sh", "-c", script}, "echo a; echo b"); got != want || err != nil {
			t.Errorf("%q printed %q, %v", script, got, err)
		}
	}
}
