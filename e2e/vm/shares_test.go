//go:build vm

package vm

import (
	"fmt"
	"strconv"
	"strings"
)

// Times mean nothing under emulation, but shares do.

const (
	spinner = "while :; do :; done"
	// hog is a guest that wants every core.
	hog = "for i in 1 2; do (" + spinner + ") & done; echo started; " + spinner
)

// atLeast allows a few measurements, as the first may begin before the agent has sampled.
func (f fleet) atLeast(what string, least float64, pids, others string) {
	f.t.Helper()
	for range 3 {
		share := f.share(pids, others)
		if f.t.Logf("%s: %.2f %%", what, share*100); share >= least {
			return
		}
	}
	f.t.Errorf("%s is under %.0f %%", what, least*100)
}

func weightsFavourTheOwnerAndSavers(f fleet) {
	f.start("hog", hog)
	f.start("saver", "trap 'echo saving; until [ -e /srv/signals/saved ]; do :; done; exit' TERM; echo started; "+
		"sleep 10000 & wait", "--migrate", "state", "--grace", "5m")
	saver := f.run("root", find("saver"))
	owner, _ := f.spin("owner", cores)
	f.atLeast("the owner's share beside guests", 0.99, owner, f.run("root", find("hog")))

	// The agent wants little, so a process that wants much stands in for it.
	standIn, stop := f.spin("root", 1)
	const unit = "/sys/fs/cgroup$(systemctl show --value -p ControlGroup sublet-agent-desk)"
	f.run("root", "echo "+standIn+" >"+unit+"/cgroup.procs")
	f.atLeast("the agent's share beside the owner", 0.1, standIn, owner)
	stop()

	background(f.t, f.command(f.t.Context(), "pause", "saver"))
	f.says("saving", "logs", "saver")
	f.atLeast("a saving guest's share beside the owner", 0.1, saver, owner)
	f.signal("saved")
}

func ownerOverSSHKeepsTheCPU(f fleet) {
	f.start("hog", hog)
	guests := f.run("root", find("hog"))
	allowed := "grep Cpus_allowed_list /proc/" + strings.Fields(guests)[0] + "/status | grep -w "

	owner, stop := f.spin("roamer", cores)
	f.atLeast("the owner's share of every core", 0.99, owner, guests)
	stop()

	_, stop = f.spin("roamer", 1)
	f.until(allowed + "'[^-]2$'")
	f.until("grep ^max /sys/fs/cgroup$(dirname $(cut -c4- /proc/" + strings.Fields(guests)[0] + "/cgroup))/cpu.max")
	stop()
	f.until(allowed + "0-2")
}

// rates are the owner's reads and the guests' writes over ten seconds, in MiB a second.
func (f fleet) rates() (reads, writes float64) {
	said := f.run("root", `moved() { cat "$@" | grep -o "$kind=[0-9]*" | cut -d= -f2 | `+
		`{ n=0; while read b; do n=$((n+b)); done; echo $n; }; }; `+
		`both() { kind=rbytes; moved /sys/fs/cgroup/user.slice/io.stat; `+
		`kind=wbytes; moved /sys/fs/cgroup/sublet-guests-*/io.stat; cut -d' ' -f1 /proc/uptime; }; both; sleep 10; both`)
	var n [6]float64
	for i, word := range strings.Fields(said) {
		var err error
		n[i], err = strconv.ParseFloat(word, 64)
		must(f.t, err)
	}
	per := (n[5] - n[2]) * (1 << 20)
	return (n[3] - n[0]) / per, (n[4] - n[1]) / per
}

func guestsYieldTheDisk(f fleet) {
	const limit = 8 * 1.25
	f.run("root", "echo none >/sys/block/vda/queue/scheduler")
	f.run("owner", "dd if=/dev/zero of=data bs=4M count=16 oflag=direct")
	read := func() (stop func()) {
		pid := f.run("owner", `timeout 10m sh -c 'while dd if=data of=/dev/null bs=64k iflag=direct; do :; done' `+
			`>/dev/null 2>&1 & echo $!`)
		stop = func() { _, _ = f.try("owner", "kill "+pid) } // It has been stopped before.
		f.t.Cleanup(stop)
		return stop
	}
	stop := read()
	alone, _ := f.rates()
	stop()

	f.start("writer", "echo started; while dd if=/dev/zero of=data bs=4M count=32 oflag=direct conv=notrunc status=none; "+
		"do :; done")
	var free float64
	f.await("the guest to write freely", func() error {
		if _, free = f.rates(); free < 2*limit {
			return fmt.Errorf("it writes %.0f MiB/s", free)
		}
		return nil
	})
	read()
	f.until("grep wbps /sys/fs/cgroup/sublet-guests-*/runs/io.max")
	beside, held := f.rates()
	f.t.Logf("the owner reads %.0f MiB/s alone and %.0f beside a guest, whose writes fall from %.0f MiB/s to %.1f",
		alone, beside, free, held)
	if held > limit {
		f.t.Error("the guest was not slowed")
	}
}
