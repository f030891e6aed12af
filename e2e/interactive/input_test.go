//go:build linux

package interactive

import (
	"errors"
	"os"
	"syscall"

	"github.com/creack/pty"

	"github.com/sublet/sublet/e2e/harness"
)

func pipeInput(u user) {
	contains(u.t, u.sh(`head -c 5000000 /dev/urandom >../data
		cat ../data | sublet run -q -- cat | cmp - ../data
		sublet run -q -- cmp /dev/stdin /dev/null <../data && exit 1
		printf 'a\nb\n' | while read x; do sublet run -q -- echo "piped $x"; done
		printf 'a\nb\n' >../list; while read x; do sublet run -q -- echo "listed $x"; done <../list
		mkfifo ../idle; sublet run -q -- echo idle <>../idle
		echo whole | sublet run -q --retries 1 -- sh -c 'echo "$SUBLET_ATTEMPT $(cat)"; [ $SUBLET_ATTEMPT = 2 ]'`),
		"piped a\npiped b\nlisted a\nlisted b\nidle\n1 whole\n2 whole\n")
}

// pipeAcrossAMove moves a command that has read half of its input, and returns all that it printed.
func pipeAcrossAMove(u user, mode string) string {
	u.Must(syscall.Mkfifo(u.Path("pipe"), 0o600))
	pipe, err := os.OpenFile(u.Path("pipe"), os.O_RDWR, 0)
	u.Must(err)
	run := u.Start("sh", "-c", `exec sublet run -q --name t --migrate `+mode+
		` -- sh -c 'while read x; do all=$all$x; echo "$all"; done; echo "end $all"' <../pipe`)
	_, err = pipe.WriteString("a\nb\n")
	u.Must(err)
	run.AwaitOutput("ab\n")
	u.moveAway("t")
	_, err = pipe.WriteString("c\n")
	if u.Must(errors.Join(err, pipe.Close())); run.Wait() != 0 {
		u.t.Errorf("it failed:\n%s", run.Output())
	}
	return run.Output()
}

func pipeAcrossARestart(u user) {
	contains(u.t, pipeAcrossAMove(u, "fresh"), "a\nab\na\nab\nabc\nend abc\n")
}

func pipeAcrossALiveMove(u user) {
	harness.NeedCRIU(u.t)
	if out := pipeAcrossAMove(u, "process"); out != "a\nab\nabc\nend abc\n" {
		u.t.Errorf("it printed:\n%s", out)
	}
}

func typeAcrossAMove(u user) {
	screen := u.OnTerminal(30, 100, "run", "-it", "--name", "t", "--env", "PS1=at$SUBLET_ATTEMPT> ",
		"--", "bash", "--norc")
	screen.Type("", "at1> ")
	screen.Type("echo made >file; stty size\r", "30 100")
	u.Must(pty.Setsize(screen.Master, &pty.Winsize{Rows: 40, Cols: 120}))
	screen.Type("until [ \"$(stty size)\" != '30 100' ]; do sleep 0.1; done; stty size\r", "40 120")
	screen.Type("sh -c 'echo $((6 * 7)); exec sleep 600'\r", "42")
	screen.Type("\x03", "^C")
	screen.Type("echo code $?\r", "code 130")
	u.moveAway("t")
	screen.Type("", "at2> ")
	screen.Type("echo $(cat file; stty size)\r", "made 40 120")
	if screen.Type("exit 7\r", "exit 7"); screen.Wait() != 7 {
		u.t.Error("the shell's code is not passed on")
	}
}

func stopAtABreakpoint(u user) {
	u.Write("project/bug.py", "x = 6\nbreakpoint()\nprint('x is', x)\n")
	u.Run("run", "-dit", "--name", "t", "--", "/usr/bin/python3", "bug.py")
	screen := u.OnTerminal(24, 80, "attach", "t")
	screen.Type("", "(Pdb)")
	if screen.Type("x *= 7\rc\r", "x is 42"); screen.Wait() != 0 {
		u.t.Error("it failed")
	}
}

func forwardAPort(u user) {
	u.Write("project/page", "hello")
	run := u.Start(harness.Sublet(), "run", "--forward", "18888", "--", "/usr/bin/python3", "-m", "http.server", "-b",
		"127.0.0.1", "18888")
	page, err := harness.Exchange(run.AwaitOutput(`is at http://(\S+)\n`), []byte("GET /page HTTP/1.0\r\n\r\n"))
	u.Must(err)
	contains(u.t, string(page), "hello")
	run.End(syscall.SIGINT)
}
