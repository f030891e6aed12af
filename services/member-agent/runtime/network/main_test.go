//go:build linux

package network

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// The tests' member is a namespace of their own, with these addresses and this resolver. A cable joins it to
// another, which stands for the rest of the world.
const (
	member4, member6 = "198.51.100.1", "2001:db8::1"
	far4, far6       = "198.51.100.2", "2001:db8::2"
	resolver         = "127.0.0.53"
	isMember         = "SUBLET_TEST_MEMBER"
	patience         = time.Minute
)

func TestMain(m *testing.M) {
	run := startMember
	if os.Getenv(isMember) != "" {
		run = func() error {
			err := furnishMember()
			if err == nil && m.Run() != 0 {
				err = errors.New("tests failed")
			}
			return err
		}
	}
	if err := run(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// startMember uses a user namespace, so it has no more rights than a rootless supervisor.
func startMember() error {
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: os.Args, Env: append(os.Environ(), isMember+"=1")}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	return cmd.Run()
}

// farMachine has only a namespace.
var farMachine = &Network{}

func furnishMember() error {
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			farMachine.namespace, err = os.Open("/proc/thread-self/ns/net")
		}
		return none, err
	})
	if err != nil {
		return err
	}
	cable := netlink.NewVeth(netlink.LinkAttrs{Name: "lan", TxQLen: -1})
	cable.PeerName, cable.PeerNamespace = "lan", netlink.NsFd(farMachine.namespace.Fd())
	if err := errors.Join(netlink.LinkAdd(cable), plugIn(member4, member6)); err != nil {
		return err
	}
	_, err = inside(farMachine, func() (int, error) { return 0, plugIn(far4, far6) })
	return errors.Join(err, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), replaceResolver())
}

func plugIn(v4, v6 string) error {
	lan, err := netlink.LinkByName("lan")
	if err != nil {
		return err
	}
	for _, prefix := range []string{v4 + "/24", v6 + "/64"} {
		address, _ := netlink.ParseAddr(prefix) // It is one of the constants.
		address.Flags = unix.IFA_F_NODAD
		err = errors.Join(err, netlink.AddrAdd(lan, address))
	}
	lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
	return errors.Join(err, netlink.LinkSetUp(lo), netlink.LinkSetUp(lan))
}

func replaceResolver() error {
	if err := unix.Mount("tmpfs", "/etc", "tmpfs", 0, ""); err != nil {
		return err
	}
	return os.WriteFile("/etc/resolv.conf", []byte("nameserver "+resolver+"\nnameserver "+member4+"\n"), 0o644)
}

// place is a guest's network, or without one the member's.
type place struct {
	t *testing.T
	*Network
}

func open(t *testing.T, spec *pb.Network) place {
	t.Helper()
	n, err := Open(spec)
	must(t, err)
	t.Cleanup(n.Close)
	return place{t, n}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func in[T any](p place, do func() (T, error)) (T, error) {
	if p.Network == nil {
		return do()
	}
	return inside(p.Network, do)
}

func (p place) listen(address string) (net.Listener, string) {
	p.t.Helper()
	listener, err := in(p, func() (net.Listener, error) { return listenTCP(p.t.Context(), address) })
	must(p.t, err)
	p.t.Cleanup(func() { _ = listener.Close() })
	return listener, fmt.Sprint(addressOf(listener.Addr()).Port())
}

// serve answers each connection, once that has said all, with a name and what it said. It returns its port.
func (p place) serve(address, name string) string {
	p.t.Helper()
	listener, port := p.listen(address)
	go accept(listener, func(c stream) {
		go func() {
			defer c.Close()
			if said, err := io.ReadAll(c); err == nil {
				_, _ = c.Write(append([]byte(name), said...))
			}
		}()
	})
	return port
}

func (p place) serveUDP(address string) string {
	p.t.Helper()
	at := net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address))
	socket, err := in(p, func() (*net.UDPConn, error) { return net.ListenUDP("udp", at) })
	must(p.t, err)
	p.t.Cleanup(func() { _ = socket.Close() })
	go func() {
		for data := make([]byte, mtu); ; {
			n, from, err := socket.ReadFrom(data)
			if err != nil {
				return
			}
			_, _ = socket.WriteTo(data[:n], from)
		}
	}()
	return fmt.Sprint(socket.LocalAddr().(*net.UDPAddr).Port)
}

func (p place) dial(kind, host, port string) (net.Conn, error) {
	return in(p, func() (net.Conn, error) {
		c, err := (&net.Dialer{Timeout: patience}).DialContext(p.t.Context(), kind, net.JoinHostPort(host, port))
		if err != nil {
			return nil, err
		}
		return c, c.SetDeadline(time.Now().Add(patience))
	})
}

func (p place) ask(host, port, question string) (string, error) {
	c, err := p.dial("tcp", host, port)
	if err != nil {
		return "", err
	}
	defer c.Close()
	_, err = io.WriteString(c, question)
	errClose := c.(stream).CloseWrite()
	answer, errRead := io.ReadAll(c)
	return string(answer), errors.Join(err, errClose, errRead)
}

func (p place) reaches(host, port, name string) {
	p.t.Helper()
	if got, err := p.ask(host, port, "?"); got != name+"?" || err != nil {
		p.t.Errorf("port %s of %s answered %q, want %s: %v", port, host, got, name, err)
	}
}

func (p place) isRefused(host, port string) {
	p.t.Helper()
	if c, err := p.dial("tcp", host, port); !errors.Is(err, unix.ECONNREFUSED) {
		p.t.Errorf("port %s of %s gave %v and %v, want a refusal", port, host, c, err)
	}
}

// isTurnedAway is for a port that takes the connection before it knows who is calling.
func (p place) isTurnedAway(host, port string) {
	p.t.Helper()
	if got, err := p.ask(host, port, "?"); got != "" || err == nil {
		p.t.Errorf("port %s of %s answered %q and %v, want a reset", port, host, got, err)
	}
}

func (p place) echoesUDP(host, port, data string) {
	p.t.Helper()
	c, err := p.dial("udp", host, port)
	must(p.t, err)
	defer c.Close()
	_, err = io.WriteString(c, data)
	must(p.t, err)
	answer := make([]byte, mtu)
	if n, err := c.Read(answer); string(answer[:n]) != data || err != nil {
		p.t.Errorf("port %s of %s echoed %d bytes of %d: %v", port, host, n, len(data), err)
	}
}
