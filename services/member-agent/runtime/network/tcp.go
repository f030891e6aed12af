//go:build linux

package network

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A flow is remembered until its id comes round, since the kernel may still be delivering its last bytes.
	flowIDs = 4 * maxConnections
	// acceptWithin is for a guest that gave up while its connection was being made.
	acceptWithin = 10 * time.Second
	// A guest's own probes end at the relay, so the relay has to find out when the other side has gone.
	keepAlive = time.Minute

	flagsAt       = 13
	syn, rst, ack = 0x02, 0x04, 0x10
)

type ends struct{ guest, remote netip.AddrPort }

// tcpFlow is a connection that a guest has made. The listener sees it come from the gateway, with its id as the port.
type tcpFlow struct {
	ends
	id       uint16
	firstSeq uint32
	accepted chan *net.TCPConn
	// dialled says that the other side has answered. Both need the lock.
	dialled, done bool
}

type tcpFlows struct {
	mu     sync.Mutex
	byEnds map[ends]*tcpFlow
	byID   map[uint16]*tcpFlow
	lastID uint16
	// listening belongs to the goroutine that reads the link.
	listening []family
}

func (t *tcpFlows) withID(id uint16) *tcpFlow {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[id]
}

func (t *tcpFlows) edit(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
}

// add needs the lock. It finds an id, as there are more of them than connections.
func (t *tcpFlows) add(f *tcpFlow) {
	if t.byID == nil {
		t.byID, t.byEnds = map[uint16]*tcpFlow{}, map[ends]*tcpFlow{}
	}
	for f.id == 0 || t.byID[f.id] != nil && !t.byID[f.id].done {
		t.lastID = t.lastID%flowIDs + 1
		f.id = t.lastID
	}
	t.remove(t.byID[f.id])
	t.remove(t.byEnds[f.ends])
	t.byID[f.id], t.byEnds[f.ends] = f, f
}

func (t *tcpFlows) remove(f *tcpFlow) {
	if f != nil && t.byID[f.id] == f {
		delete(t.byID, f.id)
		delete(t.byEnds, f.ends)
	}
}

func (n *Network) fromGuest(p packet) {
	n.beforeRankSends(p)
	n.tcp.mu.Lock()
	f := n.tcp.byEnds[ends{p.from, p.to}]
	dialled := f != nil && f.dialled
	n.tcp.mu.Unlock()
	switch seq := wire.Uint32(p.segment[4:]); {
	case p.segment[flagsAt]&(syn|ack) == syn && (f == nil || f.firstSeq != seq):
		n.begin(p, seq)
	case f == nil:
		n.reset(p)
	case dialled:
		n.toListener(f, p)
	}
}

func (n *Network) toListener(f *tcpFlow, p packet) {
	family := familyOf(f.remote.Addr())
	p.from, p.to = netip.AddrPortFrom(family.gateway, f.id), family.listener()
	n.link.send(p)
}

func (n *Network) toGuest(p packet) {
	f := n.tcp.withID(p.to.Port())
	if f == nil || f.remote.Addr().Is4() != p.to.Addr().Is4() {
		n.reset(p)
		return
	}
	p.from, p.to = f.remote, f.guest
	n.link.send(p)
}

// begin holds a guest's first packet back until the other side has answered, so that a refusal reaches it as one.
func (n *Network) begin(p packet, seq uint32) {
	p.segment = slices.Clone(p.segment)
	f := &tcpFlow{ends: ends{p.from, p.to}, firstSeq: seq, accepted: make(chan *net.TCPConn, 1)}
	n.tcp.edit(func() { n.tcp.add(f) })
	refuse := func() {
		n.tcp.edit(func() { n.tcp.remove(f) })
		n.reset(p)
	}
	carried := n.listen(familyOf(p.to.Addr())) && n.carry(func() {
		defer n.tcp.edit(func() { f.done = true })
		outer, err := n.dialOut(f.remote)
		if err != nil {
			refuse()
			return
		}
		n.tcp.edit(func() { f.dialled = true })
		n.toListener(f, p)
		select {
		case inner := <-f.accepted:
			join(n.ctx, inner, outer)
		case <-time.After(acceptWithin):
			n.tcp.edit(func() { n.tcp.remove(f) })
			abort(outer)
		}
	})
	if !carried {
		refuse()
	}
}

// listen starts a family's listener when it is first needed, and reports whether there is one.
func (n *Network) listen(f family) bool {
	if slices.Contains(n.tcp.listening, f) {
		return true
	}
	listener, err := inside(n, func() (net.Listener, error) { return listenTCP(n.ctx, f.listener().String()) })
	if err != nil {
		return false
	}
	n.keep(listener)
	n.tcp.listening = append(n.tcp.listening, f)
	go accept(listener, func(c stream) {
		from := addressOf(c.RemoteAddr())
		if flow := n.tcp.withID(from.Port()); flow != nil && from.Addr() == f.gateway {
			select {
			case flow.accepted <- c.(*net.TCPConn):
				return
			default:
			}
		}
		abort(c)
	})
	return true
}

// reset answers a packet as a closed port does.
func (n *Network) reset(p packet) {
	flags, reply := p.segment[flagsAt], make([]byte, tcpBytes)
	if flags&rst != 0 {
		return
	}
	reply[flagsAt-1], reply[flagsAt] = tcpBytes/4<<4, rst
	if flags&ack != 0 {
		copy(reply[4:8], p.segment[8:])
	} else {
		reply[flagsAt] |= ack
		wire.PutUint32(reply[8:], wire.Uint32(p.segment[4:])+1)
	}
	n.link.send(packet{unix.IPPROTO_TCP, p.to, p.from, reply})
}
