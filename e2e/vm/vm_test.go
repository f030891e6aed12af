//go:build vm

// Package vm lends a real Debian, with systemd and cgroups of version 2, under QEMU. `make test-vm` runs it.
package vm

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// released is the commit that users upgrade from.
const released = "69808ae"

var (
	deb  = flag.String("deb", "", "the package to test")
	criu = flag.String("criu", "../../.tools/criu", "a CRIU that has its libraries beside it, as .ci/get-criu leaves it")
)

func cacheDir(t *testing.T) string {
	cache, err := os.UserCacheDir()
	must(t, err)
	dir := filepath.Join(cache, "sublet-vm")
	must(t, os.MkdirAll(dir, 0o755))
	return dir
}

func releasedDeb(t *testing.T) string {
	file := filepath.Join(cacheDir(t), released+".deb")
	if _, err := os.Stat(file); err != nil {
		host(t, "sh", "-ec", `git clone -q "$(git rev-parse --show-toplevel)" "$1"; cd "$1"; git checkout -q "$2"
			deploy/release/build linux/amd64; mv dist/*.deb "$3"`, "sh", t.TempDir(), released, file)
	}
	return file
}

// programOf unpacks a package's program for the host.
func programOf(t *testing.T, deb string) string {
	dir := t.TempDir()
	host(t, "dpkg-deb", "--extract", deb, dir)
	return filepath.Join(dir, "usr/bin/sublet")
}

func (m machine) install(deb string) {
	m.copy(deb, "/tmp/package.deb")
	m.run("root", "dpkg --force-unsafe-io -i /tmp/package.deb; rm /tmp/package.deb")
}

func TestDebian(t *testing.T) {
	program := programOf(t, *deb)
	for _, release := range [][2]string{{"12", "bookworm"}, {"13", "trixie"}} {
		t.Run(release[0], func(t *testing.T) {
			m := boot(t, release[1])
			t.Run("upgrade", func(t *testing.T) { upgrade(m.in(t), program) })
			m.install(*deb)
			for _, unit := range []struct {
				name string
				test func(fleet)
			}{{"system", systemUnit}, {"user", userUnit}} {
				t.Run(unit.name, func(t *testing.T) {
					f, _ := newFleet(m.in(t), program)
					unit.test(f)
				})
			}
		})
	}
}

func (f fleet) part(name string, test func(fleet)) {
	f.t.Run(name, func(t *testing.T) { test(f.in(t)) })
}

func upgrade(m machine, program string) {
	old := releasedDeb(m.t)
	m.install(old)
	f, stop := newFleet(m, programOf(m.t, old))
	f.join("owner", "sudo sublet", "old", "")
	f.start("lasting", "echo started; "+signalled("upgraded")+"; echo finished")
	before := f.run("root", "pgrep -o -f '^sh -c .* lasting$'")

	stop()
	f.program = program
	f.up()
	f.install(*deb)
	f.t.Log(f.says(`old +version +ok`, "doctor", "old"))
	if after := f.run("root", "pgrep -o -f '^sh -c .* lasting$'"); after != before {
		f.t.Errorf("the guest was process %s, and is now %s", before, after)
	}
	f.signal("upgraded")
	f.sublet("wait", "lasting")
	if got := f.says("finished", "logs", "lasting"); got != "started\nfinished" {
		f.t.Errorf("its output is %q", got)
	}
	f.leave("owner", "sudo sublet")
}

const automounts = "--share /mnt/data --share /mnt/open:rw --share /mnt/closed"

func systemUnit(f fleet) {
	host(f.t, "tar", "-C", filepath.Dir(*criu), "-chf", filepath.Join(f.dir, "criu.tar"), "criu", "criu.d")
	f.copy(filepath.Join(f.dir, "criu.tar"), "/tmp/criu.tar")
	f.run("root", "tar -C /usr/local/sbin --no-same-owner -xf /tmp/criu.tar")
	f.run("owner", "mkdir -p bin; cp /usr/bin/sublet bin")
	f.join("owner", "PATH=$HOME/bin:$PATH https_proxy=http://name:word@127.0.0.1:3128 sudo $HOME/bin/sublet", "desk",
		automounts)
	f.part("root_runs_nothing_of_the_owners", rootRunsNothingOfTheOwners)
	f.part("doctor", func(f fleet) {
		said := f.run("owner", "sudo sublet doctor")
		f.t.Log(said)
		f.contains(said, "guests are in an idle scope, and are slowed", "ok      a guest takes")
	})
	f.part("cpu", weightsFavourTheOwnerAndSavers)
	f.part("disk", guestsYieldTheDisk)
	f.part("automount", sharesAreMountedOnDemand)
	f.part("limit_freeze_kill", cgroupsLimitFreezeAndKill)
	f.part("live_move", processMovesLive)
	f.part("reboot", taskResumesAfterAReboot)
	f.part("leave", func(f fleet) { f.leave("owner", "sudo sublet") })
}

func userUnit(f fleet) {
	f.run("root", "systemctl start slapd; systemctl restart nslcd")
	f.until("id roamer; ls /net/home/roamer; ! grep roamer /etc/passwd")
	f.join("roamer", "sublet", "roaming", automounts)
	f.part("home_on_nfs", memberKeepsToItsMachine)
	f.part("ldap", func(f fleet) {
		said, err := f.guest("id -u; id -un; getent passwd $(id -u)")
		must(f.t, err)
		f.contains(said, "5000\nadmin\nadmin:x:5000:5000:")
	})
	f.part("doctor", func(f fleet) {
		said := f.run("roamer", "sublet doctor")
		f.t.Log(said)
		f.contains(said, "kept off the cores that the owner uses", "of a core that this session wants",
			"guests start while their layers arrive")
	})
	f.part("cpu", ownerOverSSHKeepsTheCPU)
	f.part("automount", sharesAreMountedOnDemand)
	f.part("limit_freeze_kill", cgroupsLimitFreezeAndKill)
	f.part("leave", func(f fleet) { f.leave("roamer", "sublet") })
}

func rootRunsNothingOfTheOwners(f fleet) {
	agent := "/proc/" + f.run("root", "systemctl show --value -p MainPID sublet-agent-desk")
	f.contains(f.run("root", "readlink "+agent+"/exe"), "/var/lib/sublet/")
	f.run("root", fmt.Sprintf(`grep -z ^https_proxy=http://name:word@ %s/environ; `+
		`[ -z "$(grep -z '^PATH=.*/home' %[1]s/environ)" ]`, agent))
	f.run("owner", `[ -z "$(grep -rs name:word /etc/systemd /var/lib/sublet/*.env; `+
		`systemctl show sublet-agent-desk | grep name:word)" ]`)
	path, err := f.guest("echo $PATH")
	must(f.t, err)
	f.contains(path, "/home/owner/bin:")
}

func memberKeepsToItsMachine(f fleet) {
	f.run("roamer", `[ "$(stat -fc %T .)" = nfs ]; [ "$(stat -fc %T /var/tmp/sublet-5000/members/roaming)" != nfs ]; `+
		`[ ! -e .local/state/sublet ]; sublet guests`)
	const condition = `systemd-analyze condition "$(grep ConditionHost ~roamer/.config/systemd/user/sublet-agent-*)"`
	f.run("root", condition)
	// This stands in for another machine with the same home.
	f.run("root", `tr 0-9a-f 1-9a-f0 </etc/machine-id >/tmp/other-id; `+
		`unshare -m sh -ec 'mount --bind /tmp/other-id /etc/machine-id; ! `+condition+`'`)
}

// Nothing is mounted when each guest starts.
func sharesAreMountedOnDemand(f fleet) {
	const unmount = "systemctl stop mnt-data.mount mnt-open-data.mount mnt-closed-data.mount"
	f.run("root", unmount)
	said, err := f.guest("cat /mnt/data/file /mnt/open/data/file && touch /mnt/open/data/new-$$ && " +
		"! touch /mnt/data/new && ! touch /mnt/closed/data/new && rm /mnt/open/data/new-$$")
	must(f.t, err)
	f.contains(said, "on demand\non demand")

	f.run("root", unmount)
	said, err = f.guest("cat /mnt/closed/data/file && ! touch /mnt/closed/data/new", "--needs-path", "/mnt/closed/data")
	must(f.t, err)
	f.contains(said, "on demand")
}

func cgroupsLimitFreezeAndKill(f fleet) {
	_, err := f.guest("tail /dev/zero", "--memory", "48MiB")
	f.contains(fmt.Sprint(err), "having run out of the 48")

	f.start("stubborn", `trap '' TERM; setsid sh -c 'sleep 1000; :' stubborn & echo kept >file; echo started; `+
		`while sleep 1; do echo more >>file; done`, "--grace", "2s", "--migrate", "state", "--snapshot-every", "10s")
	pid := f.run("root", "pgrep -o -f '^sh -c .* stubborn$'")
	group := "/sys/fs/cgroup" + f.run("root", "cut -c4- /proc/"+pid+"/cgroup")
	f.contains(group, "/sublet-guests-", ".scope/runs/")
	f.says(`(?i)snapshot`, "show", "stubborn")
	f.until("grep 'frozen 0' " + group + "/cgroup.events")
	f.sublet("cancel", "stubborn")
	f.until("[ ! -e " + group + " ]")
}

func processMovesLive(f fleet) {
	f.join("owner", "sudo sublet", "twin", "")
	for _, member := range []string{"desk", "twin"} {
		f.says("takes work with migrate: process", "doctor", member)
	}
	f.start("live", "word=$(head -c8 /dev/urandom | od -An -tx8); echo started $word; "+signalled("moved")+
		"; echo finished $word on $(cat /proc/self/cgroup)", "--migrate", "process", "--prefer", "desk")
	f.says("desk", "ps")
	f.t.Log(f.sublet("move", "live", "twin"))
	f.signal("moved")
	f.sublet("wait", "live")
	said := f.says("finished", "logs", "live")
	var before, after string
	if _, err := fmt.Sscanf(said, "started %s\nfinished %s on", &before, &after); err != nil || before != after {
		f.t.Errorf("it did not carry on with its memory (%v):\n%s", err, said)
	}
	f.contains(said, "/sublet-guests-")
	f.run("owner", "sudo sublet leave --purge --name twin")
}

func taskResumesAfterAReboot(f fleet) {
	f.start("patient", `if [ -e saved ]; then echo resumed from $(cat saved); exit; fi; `+
		`trap 'sleep 2; echo the shutdown >saved; exit' TERM; echo started; while :; do sleep 1; done`,
		"--migrate", "state", "--grace", "2m")
	last := f.run("root", bootID)
	_, _ = f.try("root", "systemctl reboot") // The connection may go first.
	f.awaitBoot(last)
	f.sublet("wait", "patient")
	f.says("resumed from the shutdown", "logs", "patient")
}
