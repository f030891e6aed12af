//go:build linux

package sandbox

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLaterMountsComeInUnlessTheyWouldOpenAReadOnlyShare(t *testing.T) {
	onEachMachine(t, func(t *testing.T, m *machine) {
		c := m.launch.GetSandbox().GetConfinement()
		if !c.GetNamespaces() {
			return
		}
		if os.Geteuid() != 0 {
			t.Skip("mounting needs root")
		}
		// The namespace ends with this thread. Its /mnt is shared, as under systemd, but not with the machine's.
		runtime.LockOSThread()
		m.must(unix.Unshare(unix.CLONE_NEWNS))
		m.must(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
		inTmp := m.mkdir("closed")
		for _, at := range []string{"/mnt", inTmp} {
			m.must(errors.Join(unix.Mount("shares", at, "tmpfs", 0, ""), unix.Mount("", at, "", unix.MS_SHARED, "")))
		}
		defer func() { m.must(unix.Unmount(inTmp, unix.MNT_DETACH)) }()
		shares := []string{"/mnt/open", "/mnt/closed", inTmp}
		for i, share := range shares {
			m.must(errors.Join(os.MkdirAll(share+"/later", 0o777), os.Chmod(share, 0o777)))
			m.share(share, i == 0)
		}

		mounter := exec.CommandContext(t.Context(), "sh", append([]string{"-c", `until [ -e $1/asked ]; do sleep 0.02; done
			for at; do mount -t tmpfs later $at/later && echo $at >$at/later/name; done; : >$1/done`, "sh"}, shares...)...)
		m.must(mounter.Start())
		got := m.run(append([]string{"sh", "-c", `: >$1/asked; until [ -e $1/done ]; do sleep 0.02; done
			for at; do cat $at/later/name; touch $at/later/new && echo wrote; done 2>/dev/null; :`, "sh"}, shares...)...)
		want := "/mnt/open\nwrote\n"
		if c.GetUids() && c.GetLandlock() >= landlockTruncates {
			want += "/mnt/closed\n"
		}
		if got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
		m.must(mounter.Wait())
	})
}
