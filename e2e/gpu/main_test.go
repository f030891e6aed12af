//go:build linux && gpu

// Package gpu tests sublet on real NVIDIA cards. It needs python3 with PyTorch, and idle cards of 16 GiB or more.
package gpu

import (
	"context"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu/nvidia"
)

const guestBytes = 9 << 30

func TestMain(m *testing.M) { harness.Main(m) }

// rig is a fleet's home on this machine, with the scripts as its project.
type rig struct {
	*harness.Fleet
	t      *testing.T
	driver gpu.Driver
	python string
}

func newRig(t *testing.T) *rig {
	r := &rig{Fleet: harness.New(t), t: t}
	var err error
	r.driver, err = nvidia.Open(r.ctx())
	if r.Must(err); r.driver == nil {
		t.Fatal("this machine has no NVIDIA card")
	}
	r.python, err = exec.LookPath("python3")
	r.Must(err)
	r.InProject("testdata")
	return r
}

func (r *rig) ctx() context.Context {
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *rig) read(uuid string) gpu.Reading {
	r.t.Helper()
	reading, err := r.driver.Read(r.ctx(), uuid)
	r.Must(err)
	return reading
}

// script runs one outside sublet.
func (r *rig) script(uuid string, args ...string) *harness.Process {
	r.t.Helper()
	return r.Start("env", append([]string{"CUDA_VISIBLE_DEVICES=" + uuid, r.python}, args...)...)
}

// awaitGuest waits for guest.py to be at work, and finds it by its size.
func (r *rig) awaitGuest(p *harness.Process) (uuid string, process gpu.Process) {
	r.t.Helper()
	r.Await("the guest to work", func() bool { return p.Exited() || strings.Contains(p.Output(), "working\n") })
	for _, card := range r.driver.Cards() {
		for _, process := range r.read(card.UUID).Processes {
			if process.MemoryBytes >= guestBytes {
				return card.UUID, process
			}
		}
	}
	r.t.Fatalf("no card shows the guest:\n%s", p.Output())
	return "", gpu.Process{}
}

func (r *rig) shows(uuid string, pid int) bool {
	r.t.Helper()
	return slices.ContainsFunc(r.read(uuid).Processes, func(p gpu.Process) bool { return p.PID == pid })
}

// lastWords waits for a script to succeed, and returns the rest of its line that starts with a word.
func (r *rig) lastWords(p *harness.Process, word string) string {
	r.t.Helper()
	code := p.Wait()
	match := regexp.MustCompile(`(?m)^` + word + ` (.*)$`).FindStringSubmatch(p.Output())
	if code != 0 || match == nil {
		r.t.Fatalf("it exited with %d:\n%s", code, p.Output())
	}
	return match[1]
}
