//go:build linux

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// lan is a fleet whose bus and store, user and members each have a namespace and a link of 1 Gb/s to one switch.
// The user is confined on the members.
type lan struct {
	b       *testing.B
	alice   *harness.Fleet
	laptop  host
	hosts   []host
	members []*harness.Fleet
	agents  []string
}

func lanAddress(number int) string { return fmt.Sprint("198.51.100.", number+1) }

func newLAN(b *testing.B, members int) *lan {
	if os.Geteuid() != 0 {
		b.Skip("it makes network namespaces, which needs root")
	}
	sublet, admin := harness.Sublet(), harness.New(b)
	l, hub := &lan{b: b, alice: harness.New(b)}, newHost(b, admin)
	l.alice.Patience = 20 * time.Minute
	hub.run(admin, "sh", "-ec", "ip link add switch type bridge; ip link set switch up")
	const shape = "tc qdisc add dev %s root tbf rate 1gbit burst 512k latency 20ms"
	var all []host
	for i := range members + 2 {
		h, port := newHost(b, admin), fmt.Sprint("port", i)
		hub.run(admin, "sh", "-ec", fmt.Sprintf("ip link add %s type veth peer name lan netns %s; "+
			"ip link set %[1]s master switch up; ", port, h.pid)+fmt.Sprintf(shape, port))
		h.run(admin, "sh", "-ec", fmt.Sprintf("ip address add %s/24 dev lan; ip link set lan up; "+shape,
			lanAddress(i), "lan"))
		all = append(all, h)
	}
	server := all[0]
	l.laptop, l.hosts = all[1], all[2:]
	up := server.enter(sublet, "up", "--members", "0", "--advertise", lanAddress(0))
	for _, setting := range harness.Calm {
		up = append(up, "--set", setting)
	}
	admin.Start("nsenter", up...).AwaitOutput(`(?m)^(ready)`)
	l.laptop.run(l.alice, sublet, "login", server.run(admin, sublet, "invite", "user", "alice"))
	for i, h := range l.hosts {
		m, token := harness.New(b), server.run(admin, sublet, "invite", "member", fmt.Sprint("m", i+1))
		agent := m.Start("nsenter", h.enter("sh", "-c", `echo $$ joins; exec "$@"`,
			"sh", sublet, "join", token, "--owner", "admin")...)
		agent.AwaitOutput(`(?m)^(ready)`)
		l.members, l.agents = append(l.members, m), append(l.agents, agent.AwaitOutput(`(\d+) joins`))
	}
	return l
}

// run runs a command on a member, counting from 0.
func (l *lan) run(member int, words ...string) string {
	run := []string{harness.Sublet(), "run", "--no-ship", "--on", fmt.Sprint("m", member+1)}
	return l.laptop.run(l.alice, append(run, words...)...)
}

// hold returns once the first member has all of some layers on its disk. A program keeps them arriving meanwhile.
func (l *lan) hold(flags ...string) {
	const member = 0
	name := fmt.Sprint("hold-", time.Now().UnixNano())
	l.run(member, append(flags, "--detach", "--name", name, "--", "sleep", "3600")...)
	l.alice.Await("the layers to be whole", func() bool {
		all, _ := filepath.Glob(l.members[member].Home + "/members/*/layers/*") // The patterns are sound.
		whole, _ := filepath.Glob(l.members[member].Home + "/members/*/layers/*/whole")
		return len(all) > 0 && len(whole) == len(all)
	})
	l.laptop.run(l.alice, harness.Sublet(), "cancel", name)
	syscall.Sync()
}

// until times a command, from its launch to the time that it prints last.
func until(b *testing.B, run func() string) time.Duration {
	began := time.Now()
	words := strings.Fields(run())
	ended, err := strconv.ParseInt(words[len(words)-1], 10, 64)
	if err != nil {
		b.Fatal(err)
	}
	return time.Unix(0, ended).Sub(began)
}

func medianOfFive(run func() time.Duration) time.Duration {
	var times []time.Duration
	for range 5 {
		times = append(times, run())
	}
	return median(times)
}

func beside(b *testing.B, name string, took, baseline time.Duration, target float64) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(took.Seconds(), name+"-s")
	b.ReportMetric(baseline.Seconds(), name+"-baseline-s")
	if b.ReportMetric(float64(took)/float64(baseline), name+"-times"); float64(took) > target*float64(baseline) {
		b.Logf("%s misses its target of %.1f times the baseline", name, target)
	}
}

// BenchmarkEnvironment times from `run` to the end of `import torch`, in a conda environment of 1.8 GB. The baseline
// is the same on the user's machine, and where nobody has the environment, `rsync -a` to a member besides.
func BenchmarkEnvironment(b *testing.B) {
	const prefix = "/opt/sublet-torch"
	if _, err := os.Stat(prefix); err != nil {
		b.Skip("it needs PyTorch in", prefix)
	}
	l := newLAN(b, 2)
	python := []string{prefix + "/bin/python", "-c", "import torch, time; print(time.time_ns())"}
	on := func(member int) time.Duration {
		return until(b, func() string { return l.run(member, append([]string{"--environment", prefix, "--"}, python...)...) })
	}
	local := func() time.Duration { return until(b, func() string { return l.laptop.run(l.alice, python...) }) }

	target := l.members[0]
	settings := target.Write("rsyncd.conf",
		"[copy]\nread only = no\nuid = 0\npath = "+filepath.Dir(target.Write("copy/x", "")))
	target.Start("nsenter", l.hosts[0].enter("rsync", "--daemon", "--no-detach", "--config", settings)...)
	target.Await("rsync to listen", func() bool { return strings.Contains(l.hosts[0].run(target, "ss", "-ltn"), ":873 ") })
	// Both copies find the files in memory.
	l.laptop.run(l.alice, "sh", "-c", `find "$0" -type f -exec cat {} + >/dev/null`, prefix)
	began := time.Now()
	l.laptop.run(l.alice, "rsync", "-a", prefix, "rsync://"+lanAddress(2)+"/copy/")
	copied := time.Since(began)
	syscall.Sync()
	here := medianOfFive(local)

	beside(b, "nobody", on(0), copied+here, 1)
	l.hold("--environment", prefix)
	beside(b, "member", medianOfFive(func() time.Duration { return on(0) }), here, 1.2)
	beside(b, "fleet", on(1), here, 4)
}

// smallFiles makes files of 100 bytes, a thousand to a directory.
func smallFiles(f *harness.Fleet, count int) (dir string) {
	for i := range count {
		f.Write(fmt.Sprintf("data/%d/%d.txt", i/1000, i), fmt.Sprintf("%0100d", i))
	}
	return f.Path("data")
}

// BenchmarkSmallFiles times the reading of 100,000 files of data that the member has, on the guest's own clock.
func BenchmarkSmallFiles(b *testing.B) {
	const files = 100_000
	l := newLAN(b, 1)
	dir := smallFiles(l.alice, files)
	l.hold("--data", dir)
	read := []string{
		"sh", "-c", `began=$(date +%s%N); find "$0" -type f -exec cat {} + | wc -c; echo $(($(date +%s%N) - began))`, dir,
	}
	took := func(said string) (took time.Duration) {
		var bytes int
		if _, err := fmt.Sscan(said, &bytes, &took); err != nil || bytes != 100*files {
			b.Fatalf("it printed %q", said)
		}
		return took
	}
	here := medianOfFive(func() time.Duration { return took(l.laptop.run(l.alice, read...)) })
	there := medianOfFive(func() time.Duration {
		return took(l.run(0, append([]string{"--data", dir, "--"}, read...)...))
	})
	beside(b, "read", there, here, 1.1)
}

// BenchmarkMillionFiles gives the most memory that an agent has held by the time it has all of a million files, with
// its mapped files. The target is 300 MiB.
func BenchmarkMillionFiles(b *testing.B) {
	l := newLAN(b, 1)
	dir := smallFiles(l.alice, 1_000_000)
	peak := func() (kibibytes float64) {
		status, err := os.ReadFile("/proc/" + l.agents[0] + "/status")
		l.alice.Must(err)
		_, rest, _ := strings.Cut(string(status), "VmHWM:")
		_, err = fmt.Sscan(rest, &kibibytes)
		l.alice.Must(err)
		return kibibytes / 1024
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(peak(), "baseline-MiB")
	if said := l.run(0, "--data", dir, "--", "cat", dir+"/999/999999.txt"); !strings.HasSuffix(said, "0999999") {
		b.Fatalf("it printed %q", said)
	}
	l.hold("--data", dir)
	b.ReportMetric(peak(), "MiB")
}
