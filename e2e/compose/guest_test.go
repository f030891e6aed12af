//go:build linux

package compose

import (
	"cmp"
	"crypto/rand"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/testcontainers/testcontainers-go"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestContainerThatAGuestStartsIsPartOfTheGuest(t *testing.T) {
	testcontainers.SkipIfProviderIsNotHealthy(t)
	f, s := harness.New(t), &stack{t: t, name: "sublet-test-" + rand.Text()[:8]}
	start := s.documented("running-work.md",
		`docker run --rm --ulimit locks=$(ulimit -Sx) --user $(id -u):$(id -g) -v "$PWD:/work" -w /work`)
	image := cmp.Or(os.Getenv("SUBLET_BASE_IMAGE"), "debian:trixie-slim")
	f.InProject("")
	f.Up(1, harness.Calm...)
	t.Cleanup(func() { _, _ = s.try("docker rm --force " + s.name) }) // It has gone, unless the test failed.
	f.Run("run", "--detach", "--no-ship", "--name", "boxed", "--env", "DOCKER_HOST="+os.Getenv("DOCKER_HOST"),
		"--", "bash", "-c",
		start+" --name "+s.name+" "+image+` sh -c 'trap "echo saved >state; exit" TERM; echo spinning; while :; do :; done'`)
	f.AwaitOutput("spinning", "logs", "boxed")
	number, id, _ := strings.Cut(strings.TrimSpace(s.run("docker inspect --format '{{.State.Pid}} {{.Id}}' "+s.name)), " ")
	if cgroups, _ := os.ReadFile("/proc/" + number + "/cgroup"); !strings.Contains(string(cgroups), id) {
		t.Skip("the engine runs its containers on another kernel")
	}
	pid, err := strconv.Atoi(number)
	f.Must(err)

	samples, err := f.Bus().SubscribeSync(bus.Sample("m1"))
	f.Must(err)
	s.await("its load to count as a guest's", func() (string, bool) {
		msg, err := samples.NextMsg(time.Minute)
		f.Must(err)
		sample := &pb.Sample{}
		f.Must(bus.DecodeCompact(msg.Header, msg.Data, sample))
		return sample.String(), sample.GetCpuGuests()*float64(sample.GetCores()) > 0.5
	})

	f.Run("settings", "set", "owner_for=1h")
	if f.Run("reclaim"); !harness.Stopped(pid) {
		t.Error("the container runs on a machine that is reclaimed")
	}
	f.Run("lend")
	f.Await("it to carry on", func() bool { return !harness.Stopped(pid) })
	f.Run("cancel", "boxed")
	if f.AwaitTask("boxed"); harness.Alive(pid) {
		t.Error("the container has outlived its task")
	}
	if f.Run("get", "boxed", "got"); f.Read("got/0/state") != "saved\n" {
		t.Error("what the container saved did not come back")
	}
}
