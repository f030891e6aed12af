//go:build linux

package trust

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/guesttest"
)

func TestAGuestWithTheOwnersUIDReadsNoPrivateSystemFile(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("giving the member an /opt of its own needs root")
	}
	admin, a := found(t, 0), agent{}
	alice, m := login(t, admin, "alice"), a.prepare(t)
	// The namespace ends with this thread, from which the agent is started.
	runtime.LockOSThread()
	must(t, unix.Unshare(unix.CLONE_NEWNS))
	must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	must(t, unix.Mount("opt", "/opt", "tmpfs", 0, "mode=755"))
	put := func(path string, uid int, mode, dirMode os.FileMode) string {
		dir := filepath.Dir(path)
		must(t, errors.Join(os.MkdirAll(dir, dirMode), os.WriteFile(path, nil, mode), os.Chmod(path, mode),
			os.Chmod(dir, dirMode), os.Chown(path, uid, guesttest.Nobody), os.Chown(dir, uid, guesttest.Nobody)))
		return "read:" + path
	}
	const owner = guesttest.Nobody
	readable := map[string]bool{
		put("/opt/app/program", owner, 0o644, 0o755):     true,
		put("/opt/app/key", owner, 0o600, 0o755):         false,
		put("/opt/app/a/b/c/key", owner, 0o600, 0o755):   false,
		put("/opt/app/for-group", 0, 0o640, 0o755):       false,
		put("/opt/closed/notes", owner, 0o644, 0o700):    false,
		put("/opt/closed/data/set", owner, 0o600, 0o700): true,
	}
	a.join(t, admin, m, "box", "--share", "/opt/closed/data")
	check := func(name string) {
		var attempts []string
		for attempt := range readable {
			attempts = append(attempts, attempt)
		}
		for attempt, err := range try(t, alice, name, attempts...) {
			if err == nil && !readable[attempt] {
				breach(t, "the %s guest did %s", name, attempt)
			} else if err != nil && readable[attempt] {
				t.Errorf("the %s guest: %s: %v", name, attempt, err)
			}
		}
	}
	check("first")
	readable[put("/opt/app/new-key", owner, 0o600, 0o755)] = false
	readable[put("/opt/app/key", owner, 0o644, 0o755)] = true
	check("second")
}
