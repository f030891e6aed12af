//go:build linux

package layers

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/layers/lazyfs"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// guest is a shell script in a mount of an arriving layer, which only it has.
type guest struct {
	*exec.Cmd
	output bytes.Buffer
	server int
}

func (m *member) startGuest(o *origin, script string) *guest {
	if os.Geteuid() != 0 {
		m.t.Skip("mounting needs root")
	}
	h := m.hold(o.key(), o)
	await(m.t, "the layer's names", func() bool { return h.Status().Readable })
	g, at := &guest{Cmd: exec.CommandContext(m.t.Context(), "sh", "-c", script, o.dir)}, m.t.TempDir()
	g.Dir, g.Stdout, g.Stderr = at, &g.output, &g.output
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return none, err
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return none, err
		}
		if g.server, err = lazyfs.Mount(m.DirOf(o.key()), at, content.Owner{}); err != nil {
			return none, err
		}
		return none, g.Start()
	})
	must(m.t, err)
	return g
}

// wait also sees that the file system's process ends with its last user.
func (g *guest) wait() (string, error) {
	err := g.Wait()
	_, errServer := syscall.Wait4(g.server, nil, 0, nil)
	return g.output.String(), errors.Join(err, errServer)
}

// withhold keeps a file's chunks from arriving.
func (o *origin) withhold(name string) {
	o.setGate(func(ctx context.Context, hash content.Hash) error {
		if !o.inFile(name, hash) {
			return nil
		}
		<-ctx.Done()
		return ctx.Err()
	})
}

func TestAGuestStartsOnWhatItOpens(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	o.withhold("a/large")
	// The rest is stuck in its first batches, so the guest gets only what it asks for.
	o.write("a/large", random(4, 4*largeBytes))
	o.scan()
	const list = `find . -printf '%p %y %m %T@ %l\n' -type f -printf '%s\n' | sort`
	g := m.startGuest(o, `bin/tool; cat link twin; cmp c/sparse "$0/c/sparse"; test -e missing || echo none
		touch new 2>/dev/null; [ "$(`+list+`)" = "$(cd "$0"; `+list+`)" ]`)
	if got, err := g.wait(); got != "tool\nsmall\nsmall\nnone\n" || err != nil {
		t.Errorf("it printed %q, and ended with %v", got, err)
	}
}

func (m *member) awaitStarving(o *origin) {
	h := m.hold(o.key(), o)
	defer h.Release()
	await(m.t, "the guest to wait", func() bool { return h.Status().Starved > 0 })
}

func TestAGuestWaitsOutTheAgentsRestart(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	o.withhold("a/large")
	g := m.startGuest(o, `exec cmp a/large "$0/a/large"`)
	m.awaitStarving(o)
	m.restart()
	// Signals do not make its read fail.
	must(t, errors.Join(g.Process.Signal(syscall.SIGSTOP), g.Process.Signal(syscall.SIGCONT)))
	o.setGate(nil)
	o.matches(m.fetch(o))
	if got, err := g.wait(); got != "" || err != nil {
		t.Errorf("it printed %q, and ended with %v", got, err)
	}
}

func TestAGuestThatWaitsCanBeKilled(t *testing.T) {
	t.Parallel()
	o, m := newOrigin(t), newMember(t)
	o.withhold("a/large")
	// A direct read is one that the kernel lets no signal break off by itself.
	g := m.startGuest(o, `exec dd if=a/large of=/dev/null bs=4096 iflag=direct`)
	m.awaitStarving(o)
	must(t, g.Process.Kill())
	if got, err := g.wait(); err == nil || got != "" {
		t.Errorf("it printed %q, and ended with %v", got, err)
	}
}
