//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/gputest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	prometheusDir  = "../deploy/compose/prometheus/"
	prometheusHint = "Debian's package is prometheus"
)

func promtool(t *testing.T, stdin string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), need(t, "promtool", prometheusHint), args...)
	cmd.Dir, cmd.Stdin = prometheusDir, strings.NewReader(stdin)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Errorf("promtool %v: %v\n%s", args, err, output)
	}
	return string(output)
}

func TestAlertRules(t *testing.T) {
	t.Parallel()
	promtool(t, "", "check", "config", "--syntax-only", "prometheus.yml")
	promtool(t, "", "check", "rules", "--lint-fatal", "alerts.yml")
	promtool(t, "", "test", "rules", "alerts_test.yml")
}

// scraped is a fleet, and a Prometheus that scrapes it with compose's configuration.
type scraped struct {
	*gpuFleet
	metrics, prometheus string
}

func (f *scraped) tokenFile() string { return filepath.Join(f.Home, "auth", "metrics.token") }

func (f *scraped) get(address string) string {
	req, err := http.NewRequestWithContext(f.t.Context(), http.MethodGet, address, nil)
	f.Must(err)
	token, err := os.ReadFile(f.tokenFile())
	f.Must(err)
	req.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	resp, err := http.DefaultClient.Do(req)
	f.Must(err)
	body, err := io.ReadAll(resp.Body)
	f.Must(err)
	f.Must(resp.Body.Close())
	return string(body)
}

func (f *scraped) startPrometheus(program, target string) {
	config, err := os.ReadFile(prometheusDir + "prometheus.yml")
	f.Must(err)
	alerts, err := filepath.Abs(prometheusDir + "alerts.yml")
	f.Must(err)
	text := strings.NewReplacer("metrics:8080", target, "scrape_interval: 15s", "scrape_interval: 1s",
		"alerts.yml", alerts,
		"/etc/sublet-metrics/token", f.tokenFile()).Replace(string(config))
	p := f.Start(program, "--config.file", f.Write("prometheus.yml", text), "--storage.tsdb.path", f.Path("tsdb"),
		"--web.listen-address", "127.0.0.1:0")
	listening := regexp.MustCompile(`Listening on.* address=(127\.0\.0\.1:[1-9]\d*)`)
	f.Await("Prometheus to listen", func() bool { return listening.MatchString(p.Output()) })
	f.metrics, f.prometheus = "http://"+target+"/metrics", "http://"+listening.FindStringSubmatch(p.Output())[1]
}

// query returns NaN unless there is exactly one result.
func (f *scraped) query(expr string) float64 {
	var answer struct {
		Data struct{ Result []struct{ Value [2]any } }
	}
	if json.Unmarshal([]byte(f.get(f.prometheus+"/api/v1/query?query="+url.QueryEscape(expr))), &answer) != nil ||
		len(answer.Data.Result) != 1 {
		return math.NaN()
	}
	value, err := strconv.ParseFloat(fmt.Sprint(answer.Data.Result[0].Value[1]), 64)
	f.Must(err)
	return value
}

func (f *scraped) awaitNear(expr string, want, within float64) {
	f.t.Helper()
	var got float64
	defer func() {
		if f.t.Failed() {
			f.t.Logf("%s was %g", expr, got)
		}
	}()
	f.Await(fmt.Sprintf("%s to be %g", expr, want), func() bool {
		got = f.query(expr)
		return math.Abs(got-want) <= within
	})
}

func (f *scraped) awaitAll(want map[string]float64) {
	f.t.Helper()
	for expr, value := range want {
		f.awaitNear(expr, value, 1e-6)
	}
}

// cpuSeconds is what the kernel has charged a process.
func (f *scraped) cpuSeconds(pid int) float64 {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	f.Must(err)
	var user, system float64
	_, err = fmt.Sscan(strings.Join(strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))[11:], " "),
		&user, &system)
	f.Must(err)
	return (user + system) / 100
}

// reportAs sends a member's samples by hand, since no real machine's load can be set exactly.
func (f *scraped) reportAs(member string, sample *pb.Sample) {
	nc := f.Bus()
	go func() {
		for bus.Publish(nc, bus.Sample(member), sample) == nil && bus.Pause(f.t.Context(), time.Second) {
			continue
		}
	}()
}

func TestPrometheusSeesAKnownLoad(t *testing.T) {
	t.Parallel()
	program := need(t, "prometheus", prometheusHint)
	f := &scraped{gpuFleet: &gpuFleet{Fleet: harness.New(t), Machine: gputest.New(t, gputest.Card{MiB: 1000}), t: t}}
	f.Serve("up", "--members", "0", "--without", "leader,metrics")
	f.Fleet.Env = []string{"SUBLET_LOG=json"}
	leader := f.Serve("serve", "leader")
	// Behind a proxy it takes its token on loopback too, so Prometheus needs it as in compose.
	collector := f.Serve("serve", "metrics", "--http", "127.0.0.1:0", "--dashboard-url", "https://sublet.example.org")
	target := regexp.MustCompile(`http://([\d.:]+)`).FindStringSubmatch(collector.Output())[1]
	f.startPrometheus(program, target)
	f.Run(slices.Concat([]string{"settings", "set", "owner_for=1h", "replace=1h", "lost_after=2h"}, harness.Calm)...)
	f.lend("m1", f.Machine)
	f.Agent("m2")
	f.Agent("m3")
	f.reportAs("exact", &pb.Sample{Cores: 8, CpuOwner: 0.125, CpuGuests: 0.5, IoPressure: new(0.25), Gpus: []*pb.GpuLoad{
		{Index: 2, OwnerShare: 0.25, GuestsShare: 0.75},
	}})

	f.Apply("{kind: program, name: hush-spinner, pin: m3, command: [$GUEST, -spin, -1]}")
	spinner := f.AwaitSighting("spinning", 1).PID
	f.guest("hush-trainer", ", stop: {grace: 1s}")
	f.Apply("{kind: program, name: hush-mover, pin: m1, command: [$GUEST, -hold, 64]}")
	f.AwaitRunning("hush-mover", "m1")
	f.Run("pin", "hush-mover", "m2")
	move := f.AwaitVerdict("mv1")
	for _, command := range []string{"true", "true", "false"} {
		f.Try("run", "--no-ship", "--on", "m2", "--", command)
	}
	f.Run("run", "--detach", "--no-ship", "--name", "hush-waiter", "--gpus", "1", "--array", "1-5", "--", "true")
	f.Run("reclaim", "m3")

	f.awaitAll(map[string]float64{
		`sublet_members{state="up"}`: 2, `sublet_member_state{member="m3",state="withheld"}`: 1,
		`sublet_member_state{member="m1",state="up"}`: 1,
		`sublet_placements{state="running"}`:          2, `sublet_placements{state="parked"}`: 1,
		`sublet_queue_tasks{stage="sched"}`: 1, `sublet_queue_subtasks`: 5, `sublet_queue_wait_seconds_count`: 3,
		`sublet_queue_longest_wait_seconds > bool 0`:              1,
		`sublet_tasks_finished_total{kind="task",result="ok"}`:    2,
		`sublet_tasks_finished_total{kind="task",result="error"}`: 1,
		`sum(sublet_moves_total)`:                                 1, `sublet_moves_total{cause="pin",result="done"}`: 1,
		`sublet_move_gap_seconds_sum`:                     move.GetGapMs() / 1000,
		`sublet_handback_seconds_count{outcome="parked"}`: 1, `sublet_handback_seconds_sum{outcome="parked"} > bool 0`: 1,
		`sublet_gpu_memory_bytes{member="m1",gpu="0"}`:          1000 << 20,
		`sublet_gpu_memory_used_bytes{member="m1",by="guests"}`: 100 << 20,
		`sublet_leader_takeovers_total`:                         0, `sublet_leader_commit_seconds_count > bool 10`: 1,
		`sublet_history_up`:  1,
		`sublet_warmpool_up`: 1, `sum(sublet_pools)`: 0,
		`sublet_store_cap_bytes{store="KV_fleet"}`: 1 << 30,
		// Whatever time the exact member's samples stand for, its GPU was busy for all of it.
		`sum(sublet_member_cpu_seconds_total{member="exact",by="guests"}) / sum(sublet_gpu_seconds_total{member="exact",gpu="2"})`:                   4,
		`sum(sublet_member_cpu_seconds_total{member="exact",by="owner"}) / sum(sublet_gpu_seconds_total{member="exact"})`:                            1,
		`sum(sublet_member_pressure_stalled_seconds_total{member="exact",resource="io"}) / sum(sublet_gpu_seconds_total{member="exact",by="owner"})`: 1,
		`sum(sublet_fleet_cpu_seconds_total{by="guests"}) - sum(sublet_member_cpu_seconds_total{by="guests"})`:                                       0,
		`sum(sublet_fleet_gpu_seconds_total{by="guests"}) - sum(sublet_gpu_seconds_total{by="guests"})`:                                              0,
	})
	f.awaitNear(`sublet_member_memory_used_bytes{member="m2",by="guests"} / 2^20`, 72, 8)
	// It is parked, so the kernel's count stands still.
	spun := f.cpuSeconds(spinner)
	f.awaitNear(`sublet_member_cpu_seconds_total{member="m3",by="guests"}`, spun, 0.1+spun/4)
	t.Logf("the kernel counts %.2f s, and Prometheus %.2f s",
		spun, f.query(`sublet_member_cpu_seconds_total{member="m3",by="guests"}`))

	page := f.get(f.metrics)
	if said := promtool(t, page, "check", "metrics"); said != "" || strings.Contains(page, "hush") ||
		strings.Contains(page, "admin") {
		t.Errorf("promtool says %q, or a user or their work is named, in:\n%s", said, page)
	}
	contains(t, leader.Output(), `"move":"mv1"`, `"trace_id":"`+move.GetTraceId()+`"`)

	leader.End(syscall.SIGTERM)
	f.awaitAll(map[string]float64{`sublet_leader_up`: 0, `absent(sublet_members)`: 1})
	f.Serve("serve", "leader")
	f.awaitAll(map[string]float64{`sublet_leader_takeovers_total`: 1, `sublet_leader_epoch`: 2})

	// The totals and the move outlive the collector, and the events.
	gained := f.query(`sublet_fleet_cpu_seconds_total{by="guests"}`)
	collector.End(syscall.SIGTERM)
	contains(t, f.Run("status"), "3 of 3 up", "unknown, as the metrics service does not answer")
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	for _, name := range []string{bus.EventsStream, bus.SamplesStream} {
		stream, err := js.Stream(t.Context(), name)
		f.Must(err)
		f.Must(stream.Purge(t.Context(), jetstream.WithPurgeKeep(1)))
	}
	if moves := f.Moves(); len(moves) > 0 {
		t.Fatalf("the events still have %v", moves)
	}
	collector = f.Serve("serve", "metrics", "--http", "127.0.0.1:0")
	f.AwaitOutput(`mv1 .* hush-mover +m1 +m2`, "moves")
	contains(t, f.Run("usage", "--csv", "--of", "moves"), ",mv1,admin,hush-mover,m1,m2,pin,true,done,")
	contains(t, f.Run("usage", "--csv", "--of", "gpus"), ",60,exact,2,", ",60,m1,0,")
	var status struct {
		Gained struct {
			CoreHours struct{ Guests float64 } `json:"core_hours"`
		}
	}
	if f.Must(json.Unmarshal([]byte(f.Run("status", "--json")),
		&status)); !(status.Gained.CoreHours.Guests*3600 >= gained-1e-6) {
		t.Errorf("%g core-seconds had been gained, and now %g core-hours", gained, status.Gained.CoreHours.Guests)
	}

	// Another user sees members' use, and none of the admin's work.
	ann := harness.New(t)
	ann.Run("login", strings.TrimSpace(f.Run("invite", "user", "ann")))
	contains(t, ann.Run("usage", "--csv"), ",exact,")
	for _, of := range []string{"tasks", "moves"} {
		if csv := ann.Run("usage", "--csv", "--of", of); strings.Count(csv, "\n") != 1 {
			t.Errorf("ann sees:\n%s", csv)
		}
	}
	collector.Signal(syscall.SIGSTOP)
	contains(t, ann.Run("status"), "3 of 3 up", "gained")
	f.Run("lend", "m3")
}
