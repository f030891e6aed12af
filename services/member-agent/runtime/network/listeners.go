//go:build linux

package network

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// The size of the kernel's inet_diag_req_v2, and where its inet_diag_msg has the local port and address.
const requestBytes, portAt, addressAt = 56, 4, 8

// listeners asks the kernel for a network's listening TCP sockets. /proc and the netlink library go through every
// connection of the machine as well, which takes too long to be done between two packets.
type listeners struct{ socket int }

func openListeners() (*listeners, error) {
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, err
	}
	l := &listeners{socket}
	_, err = l.at(ipv4.guest)
	return l, err
}

// at returns the ports that may take a connection to an address.
func (l *listeners) at(address netip.Addr) (map[uint16]bool, error) {
	ports := map[uint16]bool{}
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		err := l.each(family, func(socket []byte) {
			bound := netip.AddrFrom16([16]byte(socket[addressAt:])).Unmap()
			if family == unix.AF_INET {
				bound = netip.AddrFrom4([4]byte(socket[addressAt:]))
			}
			if bound == address || bound.IsUnspecified() {
				ports[wire.Uint16(socket[portAt:])] = true
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return ports, nil
}

func (l *listeners) each(family byte, found func(socket []byte)) error {
	request := make([]byte, unix.SizeofNlMsghdr+requestBytes)
	binary.NativeEndian.PutUint32(request, uint32(len(request)))
	binary.NativeEndian.PutUint16(request[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(request[6:], unix.NLM_F_REQUEST|unix.NLM_F_DUMP)
	body := request[unix.SizeofNlMsghdr:]
	body[0], body[1] = family, unix.IPPROTO_TCP
	binary.NativeEndian.PutUint32(body[4:], 1<<unix.BPF_TCP_LISTEN)
	if _, err := unix.Write(l.socket, request); err != nil {
		return err
	}
	buffer := buffers.Get().(*[bufferBytes]byte)
	defer buffers.Put(buffer)
	for {
		n, err := unix.Read(l.socket, buffer[:])
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Type == unix.SOCK_DIAG_BY_FAMILY {
				found(m.Data)
			} else if code := int32(binary.NativeEndian.Uint32(m.Data)); code != 0 {
				return unix.Errno(-code)
			} else {
				return nil
			}
		}
	}
}
