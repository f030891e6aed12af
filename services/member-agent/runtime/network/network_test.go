//go:build linux

package network

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestOutgoingConnectionsAreTheMembers(t *testing.T) {
	far, guest := place{t, farMachine}, open(t, nil)
	large := make([]byte, 8<<20)
	rand.Read(large)
	for _, host := range []string{far4, far6} {
		port := far.serve(net.JoinHostPort(host, "0"), "")
		// That the guest has the same port is no obstacle.
		guest.serve(":"+port, "itself")
		var all sync.WaitGroup
		for i := range 100 {
			all.Go(func() {
				question := string(large[:len(large)>>i])
				if got, err := guest.ask(host, port, question); got != question || err != nil {
					t.Errorf("%d bytes of %d came back: %v", len(got), len(question), err)
				}
			})
		}
		all.Wait()
		guest.isRefused(host, "9")
		port = far.serveUDP(net.JoinHostPort(host, "0"))
		for _, size := range []int{0, 1, 60_000} {
			guest.echoesUDP(host, port, strings.Repeat("x", size))
		}
	}
	guest.isRefused("203.0.113.1", "9") // The member has no route there.
}

func TestLoopbackIsEachNetworksOwn(t *testing.T) {
	member, one, other := place{t: t}, open(t, nil), open(t, nil)
	for _, loopback := range []string{"127.0.0.1", "::1"} {
		port := member.serve(net.JoinHostPort(loopback, "0"), "owner")
		for _, host := range []string{loopback, "0.0.0.0", member4, member6, ipv4.relay.String(), ipv4.guest.String()} {
			one.isRefused(host, port)
		}
		one.serve(net.JoinHostPort(loopback, port), "one")
		other.isRefused(loopback, port)
		other.serve(net.JoinHostPort(loopback, port), "other")
		for name, p := range map[string]place{"owner": member, "one": one, "other": other} {
			p.reaches(loopback, port, name)
		}
	}
}

func TestLoopbackIsNotReachedOverTheLink(t *testing.T) {
	member, guest := place{t: t}, open(t, nil)
	for host, want := range map[string]bool{
		"127.0.0.1": false, "127.9.9.9": false, "0.0.0.0": false, "::1": false, "::": false, "::ffff:127.0.0.1": false,
		"224.0.0.1": false, member4: true,
	} {
		if elsewhere(ip(host)) != want {
			t.Errorf("%s counts as elsewhere: %t", host, !want)
		}
	}
	// Packets are taken in order, so the first has been dealt with once the second is answered.
	port := member.serveUDP("127.0.0.1:0")
	number, _ := strconv.Atoi(port)
	_, err := in(guest, func() (int, error) {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
		return 0, errors.Join(err, unix.BindToDevice(fd, "eth0"),
			unix.Sendto(fd, nil, 0, &unix.SockaddrInet4{Addr: Loopbacks[0].As4(), Port: number}), unix.Close(fd))
	})
	must(t, err)
	// Nor does a datagram come to the member's other addresses.
	port = member.serveUDP("0.0.0.0:0")
	for _, host := range []string{member4, member6, "198.51.100.255"} {
		c, err := guest.dial("udp", host, port)
		must(t, err)
		_, err = c.Write(nil)
		must(t, errors.Join(err, c.Close()))
	}
	guest.echoesUDP(far4, place{t, farMachine}.serveUDP(far4+":0"), "?")
	guest.udp.mu.Lock()
	defer guest.udp.mu.Unlock()
	if len(guest.udp.byEnds) != 1 {
		t.Errorf("it has the flows %v", guest.udp.byEnds)
	}
}

func TestSharedPortsAndTheResolver(t *testing.T) {
	member := place{t: t}
	member.serve("127.0.0.1:5000", "shared")
	member.serve("127.0.0.1:5001", "private")
	member.serve(resolver+":53", "resolver")
	member.serveUDP(resolver + ":53")
	member.serve(resolver+":5001", "private")
	guest := open(t, &pb.Network{SharedPorts: []uint32{5000}})
	guest.reaches("127.0.0.1", "5000", "shared")
	guest.reaches("::1", "5000", "shared")
	guest.reaches(resolver, "53", "resolver")
	guest.isRefused("127.0.0.1", "5001")
	guest.isRefused(resolver, "5001")
	for i := range 2 * maxUDPFlows {
		guest.echoesUDP(resolver, "53", fmt.Sprint(i))
	}
	for conf, want := range map[string]string{
		"": "[127.0.0.1]", "nameserver " + far4: "[" + far4 + "]",
		"# nameserver 127.0.0.2\nnameserver\t::1 \nnameserver x": "[::1]",
	} {
		if got := fmt.Sprint(resolversIn(conf)); got != want {
			t.Errorf("%q gave %s, want %s", conf, got, want)
		}
	}
}

func TestPublishedPorts(t *testing.T) {
	member, guest, stranger := place{t: t}, open(t, nil), open(t, nil)
	withdraw, err := guest.Publish([]uint32{20000, 20001})
	must(t, err)
	guest.serve(":20000", "public")
	guest.serveUDP("0.0.0.0:20000")
	guest.serve("127.0.0.1:20001", "private")
	for _, host := range []string{"127.0.0.1", "::1", member4, member6} {
		member.reaches(host, "20000", "public")
		member.echoesUDP(host, "20000", "?")
	}
	stranger.reaches(member4, "20000", "public")
	stranger.echoesUDP(member4, "20000", "?")
	member.reaches("127.0.0.1", "20001", "private")
	for _, p := range []place{member, stranger} {
		if got, _ := p.ask(member4, "20001", "?"); got != "" {
			t.Errorf("a port on the guest's loopback answered %q at the member's address", got)
		}
	}
	if _, err := stranger.Publish([]uint32{20002, 20000}); !errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("a port that is taken gave %v", err)
	}
	withdraw()
	member.isRefused("127.0.0.1", "20000")
	member.isRefused("127.0.0.1", "20002")
}

func TestRanksReachEachOtherOnAnyPort(t *testing.T) {
	for _, address := range []string{member4, member6, LocalGroupAddress} {
		t.Run(address, func(t *testing.T) {
			spec := &pb.Network{RankAddress: address, LocalGroup: "pair", Peers: &pb.Peers{Addresses: MachineAddresses()}}
			ranks := []place{open(t, spec), open(t, spec)}
			ranks[0].serve(":29500", "master")
			ranks[0].reaches(address, "29500", "master")
			for i, rank := range slices.Repeat(ranks, 10) {
				port := rank.serve(net.JoinHostPort([]string{address, ""}[i/2%2], "0"), "rank")
				rank.reaches(address, port, "rank")
				// This stands for telling the others, after which the port must be open at once.
				rank.reaches(address, "29500", "master")
				ranks[1-i%2].reaches(address, port, "rank")
			}
			// The kernel could pick one of the ports above again, as this is another address.
			private := ranks[0].serve("127.0.0.1:29501", "private")
			ranks[0].reaches(address, "29500", "master")
			ranks[1].isRefused(address, private)
			ranks[1].isRefused("127.0.0.1", private)
			ranks[1].isRefused(address, place{t: t}.serve("127.0.0.1:0", "owner"))
			ranks[1].isRefused(address, place{t: t}.serve(":0", "owner"))
			open(t, &pb.Network{RankAddress: address, LocalGroup: "other", Peers: spec.GetPeers()}).isRefused(address, "29500")
		})
	}
}

func TestOnlyItsGroupReachesARank(t *testing.T) {
	far := place{t, farMachine}
	for here, there := range map[string]string{member4: far4, member6: far6} {
		rankWith := func(peers *pb.Peers) (place, string) {
			rank := open(t, &pb.Network{RankAddress: here, LocalGroup: rand.Text(), Peers: peers})
			port := rank.serve(":0", "rank")
			rank.publishListeners()
			return rank, port
		}
		// answer is what a rank of a group with that set of ports hears when it calls from the far machine.
		answer := func(set uint32, port string) string {
			c, err := in(far, func() (*net.TCPConn, error) {
				to := netip.MustParseAddrPort(net.JoinHostPort(here, port))
				return newPeers(&pb.Peers{PortSet: set}).dial(t.Context(), to)
			})
			if err != nil {
				return ""
			}
			defer func() { _ = c.Close() }()
			_ = c.CloseWrite() // It has been reset.
			said, _ := io.ReadAll(c)
			return string(said)
		}

		group := &pb.Peers{Addresses: []string{here, there}, PortSet: 3}
		rank, port := rankWith(group)
		if own, other := answer(3, port), answer(4, port); own != "rank" || other != "" {
			t.Errorf("its own group heard %q, and another %q", own, other)
		}
		far.isTurnedAway(here, port)
		place{t: t}.isTurnedAway(here, port)
		open(t, nil).isRefused(here, port)

		listener, port := far.listen(":0")
		for caller, want := range map[place]bool{rank: true, open(t, nil): false} {
			for range 40 {
				near, err := caller.dial("tcp", there, port)
				must(t, err)
				defer near.Close()
				c, err := listener.Accept()
				must(t, err)
				defer c.Close()
				if from := addressOf(c.RemoteAddr()); newPeers(group).admit(from) != want {
					t.Errorf("a call from %s passes for a rank's: %t", from, !want)
				}
			}
		}

		if _, port = rankWith(&pb.Peers{Addresses: []string{here}, PortSet: 3}); answer(3, port) != "" {
			t.Error("a machine that has no rank was let in")
		}
		rank, port = rankWith(&pb.Peers{OpenAddresses: []string{here, there}})
		far.reaches(here, port, "rank")
		rank.reaches(here, place{t: t}.serve(":0", "unconfined"), "unconfined")
	}
}

func TestTheMembersOwnAddressesAreClosedButForWhatItOpens(t *testing.T) {
	member, guest := place{t: t}, open(t, &pb.Network{SharedPorts: []uint32{5000}})
	for port, name := range map[string]string{"5000": "shared", "5001": "private", "20005": "declared", "53": "resolver"} {
		member.serve(":"+port, name)
	}
	withdraw := Announce([]uint32{20005})
	for _, host := range []string{member4, member6} {
		guest.isRefused(host, "5001")
		guest.reaches(host, "5000", "shared")
		guest.reaches(host, "20005", "declared")
	}
	withdraw()
	guest.isRefused(member4, "20005")
	guest.reaches(member4, "53", "resolver")
	guest.isRefused(member6, "53")
}

func TestLinkLocalAddressesAreClosedButForResolversAndRanks(t *testing.T) {
	group := newPeers(&pb.Peers{Addresses: []string{"169.254.7.1", "169.254.7.2"}})
	guest := &Network{sharedPorts: []uint32{80}, resolvers: []netip.Addr{ip("169.254.7.53")}}
	cabled := &Network{rank: &rank{address: ip("169.254.7.1"), peers: group}}
	routed := &Network{rank: &rank{address: ip(member4), peers: group}}
	for _, c := range []struct {
		from *Network
		to   string
		want bool
	}{
		{guest, "169.254.7.2:80", false}, {guest, "169.254.7.53:80", false}, {guest, "169.254.7.53:53", true},
		{guest, far4 + ":80", true},
		{cabled, "169.254.7.2:80", true}, {cabled, "169.254.7.3:80", false}, {routed, "169.254.7.2:80", false},
	} {
		if got := c.from.mayReach(netip.MustParseAddrPort(c.to), false); got != c.want {
			t.Errorf("%s may be reached: %t", c.to, got)
		}
	}
}

func TestAResetIsNotTakenForAnEnd(t *testing.T) {
	server, guest := place{t, farMachine}, open(t, nil)
	listener, port := server.listen(far4 + ":0")
	near, err := guest.dial("tcp", far4, port)
	must(t, err)
	defer near.Close()
	far, err := listener.Accept()
	must(t, err)
	abort(far.(stream))
	if _, err := io.ReadAll(near); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("it ended with %v", err)
	}
}

func TestWhatAGuestWroteOutlastsIt(t *testing.T) {
	n, err := Open(nil)
	must(t, err)
	listener, port := place{t, farMachine}.listen(far4 + ":0")
	near, err := place{t, n}.dial("tcp", far4, port)
	must(t, err)
	const size = 200_000
	_, err = near.Write(make([]byte, size))
	must(t, errors.Join(err, near.Close()))
	n.Close()
	far, err := listener.Accept()
	must(t, err)
	if got, err := io.ReadAll(far); len(got) != size || err != nil {
		t.Errorf("%d bytes came: %v", len(got), err)
	}
	must(t, far.Close())
	select {
	case <-n.ctx.Done():
	case <-time.After(flushWithin / 2):
		t.Error("the network is still there")
	}
}

func TestConnectionsAreBounded(t *testing.T) {
	guest, other := open(t, nil), open(t, nil)
	port := place{t, farMachine}.serve(far4+":0", "server")
	guest.connections.Add(int64(guest.most) - 1)
	defer guest.connections.Add(1 - int64(guest.most))
	last, err := guest.dial("tcp", far4, port)
	must(t, err)
	defer last.Close()
	guest.isRefused(far4, port)
	other.reaches(far4, port, "server")
}
