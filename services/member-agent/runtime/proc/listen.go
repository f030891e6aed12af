//go:build linux

package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// NetworkOf gives the tables of the network that a process is in.
func NetworkOf(pid int) (procfs.FS, error) { return procfs.NewFS(path(pid, "")) }

// SoleListeners reports whether something listens at a TCP address of a process's network, and these
// processes hold every socket that might take a connection to it.
// One would not be enough: a guest can listen on the same port as the owner, at an address that loses to the owner's.
func SoleListeners(in int, pids []int, address netip.AddrPort) bool {
	sockets, err := listenersAt(in, address)
	if err != nil || len(sockets) == 0 {
		return false
	}
	for _, pid := range pids {
		fds, _ := numbersIn(path(pid, "fd")) // What cannot be seen does not count as held.
		for _, fd := range fds {
			link, _ := os.Readlink(path(pid, "fd/"+strconv.Itoa(fd)))
			if delete(sockets, link); len(sockets) == 0 {
				return true
			}
		}
	}
	return false
}

// HiddenListeners reports whether something listens at a TCP address of our own network, and each socket there is of
// the same user as one of these processes whose sockets we may not see. That is so for a process that has made itself
// undumpable, and in a container for all of another user's.
func HiddenListeners(pids []int, address netip.AddrPort) bool {
	sockets, err := listenersAt(os.Getpid(), address)
	if err != nil || len(sockets) == 0 {
		return false
	}
	for _, pid := range pids {
		if _, err := os.Readlink(path(pid, "exe")); errors.Is(err, fs.ErrPermission) {
			uids := Status(pid)["Uid"]
			maps.DeleteFunc(sockets, func(_ string, uid uint64) bool { return slices.Contains(uids, fmt.Sprint(uid)) })
		}
	}
	return len(sockets) == 0
}

// listenersAt names sockets as the links in /proc do, and gives the uid of each.
func listenersAt(pid int, address netip.AddrPort) (map[string]uint64, error) {
	system, err := NetworkOf(pid)
	if err != nil {
		return nil, err
	}
	v4, err := system.NetTCP() //nolint:staticcheck // Netlink is faster, but some containers lack its socket diagnostics.
	if err != nil {
		return nil, err
	}
	v6, err := system.NetTCP6() //nolint:staticcheck // The same.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	sockets := map[string]uint64{}
	for _, socket := range append(v4, v6...) {
		bound, _ := netip.AddrFromSlice(socket.LocalAddr)
		// IPv6's wildcard may take IPv4 too, but not the other way round.
		bound = bound.Unmap()
		takes := bound == address.Addr() || bound.IsUnspecified() && (bound.Is6() || address.Addr().Is4())
		if takes && socket.St == unix.BPF_TCP_LISTEN && socket.LocalPort == uint64(address.Port()) {
			sockets[fmt.Sprintf("socket:[%d]", socket.Inode)] = socket.UID
		}
	}
	return sockets, nil
}
