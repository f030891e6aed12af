//go:build linux

package interactive

import "os/exec"

func useOpenSSH(u user) {
	for _, program := range []string{"ssh", "scp", "rsync"} {
		if _, err := exec.LookPath(program); err != nil {
			u.t.Skipf("%s is not installed; .ci/run names its package", program)
		}
	}
	u.Write("project/page", "hello")
	u.Write("config", u.Run("ssh", "--config"))
	u.Write("tree/sub/a b", "text")
	private := u.Write("private", "")
	u.Run("run", "-d", "--name", "Box", "--", "/usr/bin/python3", "-u", "-m", "http.server", "-b", "127.0.0.1", "18889")
	u.AwaitOutput("Serving", "logs", "Box")
	contains(u.t, u.sh(`cd ..; head -c 3000000 /dev/urandom >tree/big; ln -s big tree/link
		echo piped | ssh -F config Box.sublet 'cat - page; test ! -e `+private+` && exit 5' || echo " code $?"
		ssh -F config -tt Box.0.sublet 'tty; stty -opost; echo raw' </dev/null
		scp -q -F config tree/big Box.sublet:; scp -q -F config Box.sublet:big back; cmp back tree/big
		rsync -a -e 'ssh -F config' tree/ Box.sublet:synced/; sublet cp Box:synced fetched; diff -r tree fetched
		sublet cp tree Box/0:; rsync -a -e 'ssh -F config' Box.sublet:tree/ again/; diff -r tree again; test -L again/link
		printf 'GET /page HTTP/1.0\r\n\r\n' | ssh -F config -W localhost:18889 Box.sublet
		sublet ssh Box ls -d synced; ! sublet cp Box:nothing .; ! ssh -F config Bx.sublet true; sublet cancel Box`),
		"piped\nhello code 5\n", "/dev/pts/", "raw\n", "\r\n\r\nhello", "synced\n", "does not exist", `did you mean "Box"`)
}
