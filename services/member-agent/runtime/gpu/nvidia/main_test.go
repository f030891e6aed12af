//go:build linux && (amd64 || arm64)

package nvidia

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sublet/sublet/internal/gputest"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const listCards = "--list-cards"

// The loader reads LD_LIBRARY_PATH only as a process starts.
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != listCards {
		os.Exit(m.Run())
	}
	d, err := Open(context.Background())
	if d == nil {
		fmt.Print(err)
		return
	}
	fmt.Print(d.Cards()[0].UUID, " ", d.CanPark())
}

func tryOpen(ctx context.Context, m *gputest.Machine) (gpu.Driver, error) {
	return open(ctx, filepath.Join(m.Dir, nvmlName), filepath.Join(m.Dir, cudaName))
}

func mustOpen(t *testing.T, m *gputest.Machine) gpu.Driver {
	t.Helper()
	d, err := tryOpen(t.Context(), m)
	must(t, err)
	return d
}

func mustRead(t *testing.T, d gpu.Driver, uuid string) gpu.Reading {
	t.Helper()
	r, err := d.Read(t.Context(), uuid)
	must(t, err)
	return r
}

func sleeper(t *testing.T) *os.Process {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sleep", "600")
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The end of the test kills it.
	return cmd.Process
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, have, want T) {
	t.Helper()
	if diff := cmp.Diff(want, have); diff != "" {
		t.Fatalf("(-want +have):\n%s", diff)
	}
}

func fails(t *testing.T, have, want error) {
	t.Helper()
	if !errors.Is(have, want) {
		t.Fatalf("the error is %v, not %v", have, want)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}
