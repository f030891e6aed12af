//go:build linux

package bench

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// ranksScript has rank 1 send to rank 0 for five seconds, after timing some round trips. Rank 0 prints both figures.
const ranksScript = `
import os, socket, time
master, block = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), bytearray(1 << 20)
if os.environ["RANK"] == "0":
    peer, trips, size = socket.create_server(master).accept()[0], [], 0
    for _ in range(1001):
        began = time.monotonic()
        peer.send(b"?"), peer.recv(1)
        trips.append(time.monotonic() - began)
    began = time.monotonic()
    while n := peer.recv_into(block):
        size += n
    print("figures", 8 * size / (time.monotonic() - began), sorted(trips)[500])
else:
    while (peer := socket.socket()).connect_ex(master):
        time.sleep(0.05)
    for _ in range(1001):
        peer.send(peer.recv(1))
    until = time.monotonic() + 5
    while time.monotonic() < until:
        peer.sendall(block)
`

// host is a network namespace.
type host struct {
	b   *testing.B
	pid string
}

func newHost(b *testing.B, f *harness.Fleet) host {
	holder := f.Start("unshare", "--net", "sh", "-c", "ip link set lo up; echo $$ holds; exec sleep 600")
	return host{b, holder.AwaitOutput(`(\d+) holds`)}
}

func (h host) enter(words ...string) []string {
	return slices.Concat([]string{"--net", "--target", h.pid}, words)
}

func (h host) run(f *harness.Fleet, words ...string) string {
	cmd := exec.CommandContext(h.b.Context(), "nsenter", h.enter(words...)...)
	cmd.Dir, cmd.Env, cmd.Stderr = f.Dir, append(os.Environ(), "SUBLET_HOME="+f.Home), new(strings.Builder)
	output, err := cmd.Output()
	if err != nil {
		h.b.Fatalf("%.80q: %v\n%s%s", words, err, output, cmd.Stderr)
	}
	return strings.TrimSpace(string(output))
}

// BenchmarkRanks runs a group on two members, with a link of 1 Gb/s between their namespaces. Its target is 90 % of
// that for confined ranks. Headers take 4 %, which the owner's ranks show.
func BenchmarkRanks(b *testing.B) {
	if os.Geteuid() != 0 {
		b.Skip("it makes network namespaces, which needs root")
	}
	for _, kind := range []string{"root", "rootless"} {
		b.Run(kind, func(b *testing.B) {
			sublet, admin, alice := harness.Sublet(), harness.New(b), harness.New(b)
			hosts := []host{newHost(b, admin), newHost(b, admin)}
			hub := hosts[0]
			hub.run(admin, strings.Fields("ip link add lan type veth peer name lan netns "+hosts[1].pid)...)
			for i, h := range hosts {
				h.run(admin, "sh", "-ec", fmt.Sprintf("ip address add 198.51.100.%d/24 dev lan; ip link set lan up; "+
					"tc qdisc add dev lan root tbf rate 1gbit burst 512k latency 20ms", i+1))
			}
			up := hub.enter(sublet, "up", "--members", "0", "--advertise", "198.51.100.1")
			for _, setting := range harness.Calm {
				up = append(up, "--set", setting)
			}
			admin.Start("nsenter", up...).AwaitOutput(`(?m)^(ready)`)
			hub.run(alice, sublet, "login", hub.run(admin, sublet, "invite", "user", "alice"))
			for i, h := range hosts {
				m := harness.New(b)
				token := hub.run(admin, sublet, "invite", "member", fmt.Sprint("m", i+1))
				join := []string{sublet, "join", token, "--owner", "admin"}
				if kind == "rootless" {
					join = append(strings.Fields("unshare --user --map-user=1000 --map-group=1000"), join...)
				}
				m.Start("nsenter", h.enter(join...)...).AwaitOutput(`(?m)^(ready)`)
			}
			for name, user := range map[string]*harness.Fleet{"owner": admin, "confined": alice} {
				b.Run(name, func(b *testing.B) {
					said := hub.run(user, sublet, "run", "--no-ship", "--members", "2", "--time", "2m", "--",
						"/usr/bin/python3", "-c", ranksScript)
					var bitsPerSecond, seconds float64
					_, figures, _ := strings.Cut(said, "figures")
					_, err := fmt.Sscan(figures, &bitsPerSecond, &seconds)
					user.Must(err)
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(100*bitsPerSecond/1e9, "%-of-link")
					b.ReportMetric(1e6*seconds, "round-trip-µs")
				})
			}
		})
	}
}

// BenchmarkOwnNetwork gives what a network adds to a confined guest, against a member that shares all its ports.
// It counts the CPU time of the keeper and its children, which others' load changes less than it does the clock's.
func BenchmarkOwnNetwork(b *testing.B) {
	const subtasks, sleepers = 300, 50
	for name, flags := range map[string][]string{"own": nil, "shared": {"--share-port", "all"}} {
		b.Run(name, func(b *testing.B) {
			f := harness.New(b)
			f.Up(0, harness.Calm...)
			f.Serve(append([]string{"serve", "agent", "--name", "m1"}, flags...)...)
			user, keeper := f.User("alice"), f.Keepers("m1")[0]
			user.Patience = 5 * time.Minute
			read := func(pid int, file string) string {
				text, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/", file))
				f.Must(err)
				return string(text)
			}
			kibibytes := func() (sum int) {
				for _, pid := range append(harness.Children(keeper), keeper) {
					_, rest, _ := strings.Cut(read(pid, "status"), "RssAnon:")
					n, _ := strconv.Atoi(strings.Fields(rest)[0]) // The kernel wrote it.
					sum += n
				}
				return sum
			}
			before := kibibytes()
			user.Apply(fmt.Sprintf("{kind: program, name: idle, replicas: %d, needs: {cpu: 0.001}, "+
				"command: [sh, -c, 'echo up; exec sleep 600']}", sleepers))
			user.Await("all to start", func() bool { return strings.Count(user.Run("logs", "idle"), "up") == sleepers })
			b.ReportMetric(float64(kibibytes()-before)/sleepers, "KiB/idle-guest")
			user.Run("delete", "idle")
			user.Await("all to end", func() bool { return len(harness.Children(keeper)) == 0 })

			spent := func() (sum time.Duration) {
				for _, ticks := range strings.Fields(read(keeper, "stat"))[13:17] {
					n, _ := strconv.Atoi(ticks) // The same.
					sum += time.Duration(n) * 10 * time.Millisecond
				}
				return sum
			}
			cpu, began := spent(), time.Now()
			user.Run("run", "--no-ship", "--array", fmt.Sprint("1-", subtasks), "--", "true")
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(millis(time.Since(began))/subtasks, "ms/no-op")
			b.ReportMetric(millis(spent()-cpu)/subtasks, "cpu-ms/no-op")
		})
	}
}
