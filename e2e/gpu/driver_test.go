//go:build linux && gpu

package gpu

import (
	"context"
	"math"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

func (r *rig) smi(uuid, query string) (rows [][]string) {
	r.t.Helper()
	output, err := exec.CommandContext(r.ctx(), "nvidia-smi", "--id="+uuid, query,
		"--format=csv,noheader,nounits").Output()
	r.Must(err)
	for line := range strings.Lines(string(output)) {
		rows = append(rows, strings.Split(strings.TrimSpace(line), ", "))
	}
	return rows
}

// near allows for rounding, and for a desktop's comings and goings.
func near(bytes uint64, mibs ...string) bool {
	rest := float64(bytes >> 20)
	for _, text := range mibs {
		mib, err := strconv.ParseFloat(text, 64)
		if err != nil {
			return false
		}
		rest -= mib
	}
	return math.Abs(rest) <= 64
}

func TestTheDriverAgreesWithNvidiaSMI(t *testing.T) {
	r := newRig(t)
	uuid, guest := r.awaitGuest(r.script(r.driver.Cards()[0].UUID, "guest.py", "--until", r.Path("never")))
	for _, card := range r.driver.Cards() {
		reading, row := r.read(card.UUID), r.smi(card.UUID, "--query-gpu=index,name,memory.used,memory.free")[0]
		t.Logf("%+v: %+v", card, reading)
		if row[0] != strconv.Itoa(card.Index) || row[1] != card.Model || !near(reading.UsedBytes, row[2]) ||
			!near(card.MemoryBytes, row[2], row[3]) {
			t.Errorf("nvidia-smi says %q", row)
		}
		if reading.Fault != "" {
			t.Errorf("%s: %s", card.UUID, reading.Fault)
		}
		for _, device := range card.Devices {
			if _, err := os.Stat(device); err != nil {
				t.Error(err)
			}
		}
	}
	rows := r.smi(uuid, "--query-compute-apps=pid,used_memory")
	if !slices.ContainsFunc(rows,
		func(row []string) bool { return row[0] == strconv.Itoa(guest.PID) && near(guest.MemoryBytes, row[1]) }) {
		t.Errorf("the driver shows %+v, and nvidia-smi %q", guest, rows)
	}
	var shares gpu.Shares
	began := time.Now()
	r.Await("the samples to show the guest busy", func() bool {
		reading := r.read(uuid)
		shares.Add(time.Since(began), reading)
		return reading.Utilisation > 0.5 && shares.Of(func(pid int) bool { return pid == guest.PID }) > 0.5
	})
}

func TestTheDriverParksAndResumes(t *testing.T) {
	r := newRig(t)
	r.Must(r.driver.CanPark())
	r.Must(r.driver.Prepare(r.ctx()))
	script := r.script(r.driver.Cards()[0].UUID, "guest.py", "--until", r.Path("enough"))
	uuid, guest := r.awaitGuest(script)
	if guest.PID != script.PID() {
		t.Fatalf("NVML calls process %d %d, so it sees another PID namespace", script.PID(), guest.PID)
	}
	for _, step := range []struct {
		name  string
		call  func(context.Context, int) error
		state gpu.State
	}{
		{"Lock", r.driver.Lock, gpu.Locked},
		{"Checkpoint", r.driver.Checkpoint, gpu.Parked},
		{"Restore", func(ctx context.Context, pid int) error { return r.driver.Restore(ctx, pid) }, gpu.Locked},
		{"Unlock", r.driver.Unlock, gpu.Running},
	} {
		began := time.Now()
		r.Must(step.call(r.ctx(), guest.PID))
		t.Logf("%s took %v", step.name, time.Since(began))
		state, err := r.driver.State(r.ctx(), guest.PID)
		if r.Must(err); state != step.state {
			t.Fatalf("after %s it is %v", step.name, state)
		}
		r.Await("the card to show that", func() bool { return r.shows(uuid, guest.PID) == (state != gpu.Parked) })
	}
	r.Write("enough", "")
	r.lastWords(script, "result")
}
