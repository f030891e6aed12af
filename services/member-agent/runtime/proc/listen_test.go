//go:build linux

package proc

import (
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAListenerMayBeThatOfAHiddenProcessOfItsUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("processes of two users need root")
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	address := listener.Addr().(*net.TCPAddr).AddrPort()
	for uid, want := range map[uint32]bool{0: true, 65534: false} {
		sleeper := exec.CommandContext(t.Context(), "sleep", "600")
		sleeper.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid}}
		if err := sleeper.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = sleeper.Wait() })
		pids := []int{sleeper.Process.Pid}
		if HiddenListeners(pids, address) {
			t.Errorf("a process of uid %d that is in view was taken for the listener", uid)
		}
		// Without capabilities, a thread may look into neither of them.
		got, err := OnSpareThread(func() (bool, error) {
			var none [2]unix.CapUserData
			err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
			return HiddenListeners(pids, address), err
		})
		if got != want || err != nil {
			t.Errorf("a hidden process of uid %d may be the listener: %t, %v", uid, got, err)
		}
	}
}
