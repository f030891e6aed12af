//go:build linux

// Package install installs sublet outside the checkout in each way that docs/getting-started.md gives,
// and uses what it finds there.
package install

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
)

const (
	module = "github.com/sublet/sublet"
	// A pre-release, since dpkg spells those in its own way.
	tag, debianVersion = "v0.7.0-rc.1", "0.7.0~rc.1"
)

// shell runs scripts in a scratch directory, $SCRATCH.
type shell struct {
	*testing.T
	dir string
}

func (s shell) try(script string) (string, error) {
	cmd := exec.CommandContext(s.Context(), "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir = s.dir
	cmd.Env = append(os.Environ(), "SCRATCH="+s.dir, "SUBLET_HOME="+filepath.Join(s.dir, "home"), "MODULE="+module,
		"TAG="+tag, "ARCH="+runtime.GOARCH,
		// These are the settings that go and git come with. Git is held to local files.
		"GOFLAGS=-buildvcs=auto", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_ALLOW_PROTOCOL=file",
		"PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// run runs a script that must succeed and print each of some texts.
func (s shell) run(script string, texts ...string) string {
	s.Helper()
	output, err := s.try(script)
	if err != nil {
		s.Fatalf("%s\n%v:\n%s", script, err, output)
	}
	for _, text := range texts {
		if !strings.Contains(output, text) {
			s.Errorf("%s\nprints no %q:\n%.4000s", script, text, output)
		}
	}
	return output
}

func (s shell) part(name string, test func(shell)) {
	s.Run(name, func(t *testing.T) { test(shell{t, s.dir}) })
}

func (s shell) demo(program string) {
	s.Helper()
	// A machine on which sublet has just been installed has no CRIU that works.
	const withoutCRIU = `mkdir -p "$SCRATCH/no-criu"; ln -sf /bin/false "$SCRATCH/no-criu/criu"
		PATH=$SCRATCH/no-criu:$PATH; `
	s.part("demo", func(s shell) { s.run(withoutCRIU+program+" demo", "resumed at step", "the results are equal") })
}

// The parts run in turn, since a demo needs idle cores.
func TestInstall(t *testing.T) {
	for _, program := range []string{"git", "dpkg", "dpkg-deb", "systemd-analyze"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed", program)
		}
	}
	checkout, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("CHECKOUT", checkout)
	s := shell{t, t.TempDir()}
	// The origin has the checkout's files as they are now, committed or not.
	s.run(`git init -q --bare origin
		git() { command git --git-dir "$SCRATCH/origin" -C "$CHECKOUT" --work-tree . -c user.name=test -c user.email=test@localhost "$@"; }
		echo .tools >origin/exclude
		git -c core.excludesFile="$SCRATCH/origin/exclude" add --all && git commit -q -m 'All of it' && git tag "$TAG"
		command git clone -q "file://$SCRATCH/origin" clone`)
	// With -trimpath, every dependency would be compiled again.
	s.run(`make -C clone release PLATFORMS="linux/$ARCH" RELEASE_FLAGS=; cd clone/dist; sha256sum --check SHA256SUMS`,
		".deb: OK", ".tar.gz: OK")

	s.part("package", fromPackage)
	s.part("archive", fromArchive)
	s.part("clone", fromClone)
	s.part("module", fromModule)
}

// dpkg installs under $SCRATCH/root, which has no C library of its own.
// The package's scripts find a systemctl that only takes notes.
const dpkg = `PATH=$SCRATCH/stand-in:$PATH dpkg --root "$SCRATCH/root" --log /dev/null --force-script-chrootless,not-root,depends `

func fromPackage(s shell) {
	s.run(`mkdir -p stand-in root/var/lib/{dpkg,sublet} root/run/systemd/system
		printf '#!/bin/sh\necho "systemctl $*"\n[ "$1" != is-active ] || [ -e "$SCRATCH/lent" ]\n' >stand-in/systemctl
		chmod +x stand-in/systemctl`)
	if said := s.run(dpkg+`--install clone/dist/*.deb`,
		"systemctl daemon-reload"); regexp.MustCompile(`systemctl.*(start|enable)`).MatchString(said) {
		s.Errorf("installing starts something:\n%s", said)
	}
	s.run(dpkg+`--status sublet`, "Version: "+debianVersion+"\n")
	s.run(`cd root; md5sum --quiet --check var/lib/dpkg/info/sublet.md5sums; usr/bin/sublet version`, "sublet "+tag+" ")
	s.demo("root/usr/bin/sublet")

	s.run(`cd root/usr/share
		for command in $(../bin/sublet __completeNoDesc '' 2>/dev/null | grep -v -e : -e help); do ls "man/man1/sublet-$command.1.gz"; done
		zcat man/man1/sublet-serve-agent.1.gz
		ls zsh/vendor-completions/_sublet fish/vendor_completions.d/sublet.fish doc/sublet/{copyright,docs/fleet.md,examples/counter.yaml}
		source bash-completion/completions/sublet; complete -p sublet`,
		"sublet-reclaim.1.gz", `\-\-cpus`, strings.ReplaceAll(tag, "-", `\-`), "__start_sublet")
	s.run(`mkdir units; cd units; cp ../root/usr/lib/systemd/system/* .; cat ./*
		sed -i "s|/usr/bin/sublet|$SCRATCH/root&|" ./*; systemd-analyze verify ./*`,
		`ExecStart="/usr/bin/sublet" "up"`, `ExecStart="/usr/bin/sublet" "serve" "agent"`,
		"ConditionPathExistsGlob=/var/lib/sublet/auth/member-*.creds", "KillMode=process")

	s.run(dpkg+`--install clone/dist/*.deb`, "systemctl try-restart sublet.service sublet-agent*.service")
	if said, err := s.try(`touch lent; ` + dpkg + `--remove sublet`); err == nil ||
		!strings.Contains(said, "sudo sublet leave") {
		s.Errorf("removing it from a machine that is lent gives %v:\n%s", err, said)
	}
	s.run(`rm lent; cp root/usr/bin/sublet packaged; touch root/var/lib/sublet/keys
		`+dpkg+`--purge sublet; test ! -e root/usr/bin/sublet; ls root/var/lib/sublet/keys`,
		"systemctl disable --now sublet.service")
}

// The archive needs no demo of its own, as it holds the package's program.
func fromArchive(s shell) {
	s.run(`mkdir prefix; tar -C prefix --strip-components 1 -xf "clone/dist/sublet_${TAG#v}_linux_$ARCH.tar.gz"
		cmp packaged prefix/bin/sublet; ls prefix/share/man/man1/sublet.1.gz; prefix/bin/sublet version`, "sublet "+tag+" ")
}

func fromClone(s shell) {
	s.run(`GOBIN=$SCRATCH/bin go install -C clone ./cmd/sublet; rm -rf clone; bin/sublet version`, "sublet "+tag+" ")
	s.demo("bin/sublet")
}

// fromModule goes as far as the linker's input: the go command refuses a module with a replace directive,
// or a file that it cannot pack. Git fetches it from the local origin, into a module cache of its own,
// from which everything would be compiled again.
func fromModule(s shell) {
	s.run(`GOWORK=off go mod download -C "$CHECKOUT"
		export GOPROXY=file://$(go env GOMODCACHE)/cache/download GOMODCACHE=$SCRATCH/modules GOPRIVATE=$MODULE GOSUMDB=off GOBIN=$SCRATCH/bin
		export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$SCRATCH/origin.insteadOf GIT_CONFIG_VALUE_0=https://$MODULE
		go install -modcacherw -n "$MODULE/cmd/sublet@latest" >plan 2>&1 || { tail plan; exit 1; }
		grep ^modinfo plan`, `\nmod\t`+module+`\t`+tag+`\t`)
}
