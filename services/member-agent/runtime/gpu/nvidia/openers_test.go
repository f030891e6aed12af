//go:build linux && (amd64 || arm64)

package nvidia

import (
	"bufio"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sublet/sublet/internal/gputest"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

// started runs a script that prints the id of a process and then reads its input, and returns that id.
func started(t *testing.T, program []string, script string) (pid int) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program[0], append(program[1:], script)...)
	_, errIn := cmd.StdinPipe()
	out, errOut := cmd.StdoutPipe()
	must(t, errors.Join(errIn, errOut, cmd.Start()))
	t.Cleanup(func() { _ = cmd.Wait() }) // The end of the test kills it.
	_, err := fmt.Fscanln(bufio.NewReader(out), &pid)
	must(t, err)
	return pid
}

const thenWait = "; echo $$; read line"

func TestOnlyAProgramThatMayComputeIsAnOpener(t *testing.T) {
	m := gputest.New(t, gputest.Card{}, gputest.Card{})
	t.Setenv(nodesVariable, filepath.Join(m.Dir, "dev"))
	d, python := mustOpen(t, m), m.Program("python")
	equal(t, d.Opener(started(t, python, "initialise"+thenWait)), map[string]int{m.UUID(0): 1, m.UUID(1): 0})
	for what, pid := range map[string]int{
		"a program that has only loaded CUDA": started(t, python, "true"+thenWait),
		"nvidia-smi":                          started(t, m.Program("nvidia-smi"), "initialise"+thenWait),
		"a desktop":                           started(t, m.Program("shell", "libEGL_nvidia.so.0"), "initialise"+thenWait),
		"a forked worker":                     started(t, python, "initialise; exec 5<&0; read line <&5 & echo $!; wait"),
		"a program without CUDA":              started(t, python, "initialise; LD_PRELOAD= exec sh -c 'true"+thenWait+"'"),
	} {
		if opens := d.Opener(pid); opens != nil {
			t.Errorf("%s has %v", what, opens)
		}
	}
}

func TestOpensAreNoticed(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	t.Setenv(nodesVariable, filepath.Join(m.Dir, "dev"))
	var noticed atomic.Bool
	d, ended := mustOpen(t, m), make(chan error)
	go func() { ended <- d.WatchOpens(t.Context(), func() { noticed.Store(true) }) }()
	t.Cleanup(func() { must(t, <-ended) })
	await(t, "word of an open", func() bool {
		started(t, m.Program("python"), "initialise; echo $$")
		return noticed.Load()
	})
}

func TestTheCardsThatAProcessMayUse(t *testing.T) {
	for _, c := range []struct{ second, environment, want string }{
		{"A", "", "01"},
		{"A", "CUDA_VISIBLE_DEVICES=", ""},
		{"A", "CUDA_VISIBLE_DEVICES=-1", ""},
		{"A", "CUDA_VISIBLE_DEVICES=1", "1"},
		{"A", "CUDA_VISIBLE_DEVICES=1,7,0", "1"},
		{"A", "CUDA_VISIBLE_DEVICES=0 NVIDIA_VISIBLE_DEVICES=1", "01"},
		{"B", "CUDA_VISIBLE_DEVICES=1", "01"},
		{"B", "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID", "1"},
		{"B", "CUDA_VISIBLE_DEVICES=GPU-b", "1"},
	} {
		got, cards := "", []*card{
			{Card: gpu.Card{UUID: "GPU-aa", Model: "A"}}, {Card: gpu.Card{UUID: "GPU-bb", Model: c.second, Index: 1}},
		}
		for _, card := range visible(cards, strings.Fields(c.environment)) {
			got += fmt.Sprint(card.Index)
		}
		if got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
