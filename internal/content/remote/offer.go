package remote

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/pki"
)

// A direct connection is an offer of the holder's, made inside a tunnel. The bus has proved who is at each end of that,
// so the holder's certificate and the caller's ticket need no other witness. The connection ends with the tunnel, and
// so with a revocation, and each request on it is granted as it would be on the bus.
//
// A holder keeps no port open. It listens for one connection, and only once it has granted the caller a large transfer.

// DirectEnv set to "off" keeps all of a process's transfers on the bus.
const DirectEnv = "SUBLET_DIRECT"

const (
	// A caller that would take an offer gives its address. The offer is where to call, whom to expect and what to say.
	fromHeader                                     = "Sublet-From"
	addressHeader, certificateHeader, ticketHeader = "Sublet-Address", "Sublet-Certificate", "Sublet-Ticket"
	// offerAfter is what a tunnel must carry within a second. Less is not worth a handshake, or is crossing a link so
	// slow that the queue which TCP builds there would hold up beats.
	offerAfter = 4 << 20
	offerLasts = 5 * time.Second
)

// hostOf returns the zero address for anything but an IP address with a port.
func hostOf(address string) netip.Addr {
	parsed, _ := netip.ParseAddrPort(address)
	return parsed.Addr().Unmap()
}

// ownAddress is the one from which a connection reaches the bus. It is invalid if there is to be no direct transfer.
func ownAddress(nc *nats.Conn) netip.Addr {
	if os.Getenv(DirectEnv) == "off" {
		return netip.Addr{}
	}
	return hostOf(nc.LocalAddr())
}

// offerer makes at most one offer to the caller at the end of a tunnel.
type offerer struct {
	nc *nats.Conn
	// serve is given the caller's connection.
	serve func(link)

	mu      sync.Mutex
	since   time.Time
	bytes   int
	offered bool
}

// due counts a request that was granted, with its reply.
func (o *offerer) due(bytes int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if time.Since(o.since) > time.Second {
		o.since, o.bytes = time.Now(), 0
	}
	o.bytes += bytes
	due := !o.offered && o.bytes >= offerAfter
	o.offered = o.offered || due
	return due
}

// consider adds an offer to a reply, if it is time for one. Whatever fails leaves the transfer on the bus.
func (o *offerer) consider(ctx context.Context, request, reply *nats.Msg) {
	caller, err := netip.ParseAddr(request.Header.Get(fromHeader))
	if err != nil || !o.due(len(request.Data)+len(reply.Data)) {
		return
	}
	own := ownAddress(o.nc)
	if own.IsLoopback() && !caller.IsLoopback() {
		// This machine runs the bus. Connecting a datagram socket sends nothing, and shows the address that faces the caller.
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(caller, 9)))
		if err != nil {
			return
		}
		own = hostOf(conn.LocalAddr().String())
		_ = conn.Close()
	}
	certificate, err := pki.SelfSigned()
	if err != nil || !own.IsValid() {
		return
	}
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(own, 0)))
	if err != nil {
		return
	}
	ticket := rand.Text()
	reply.Header = nats.Header{
		addressHeader: {listener.Addr().String()}, ticketHeader: {ticket},
		certificateHeader: {base64.StdEncoding.EncodeToString(certificate.Certificate[0])},
	}
	go o.accept(ctx, listener, certificate, ticket)
}

func (o *offerer) accept(ctx context.Context, listener *net.TCPListener, certificate tls.Certificate, ticket string) {
	_ = listener.SetDeadline(time.Now().Add(offerLasts)) // It is open.
	conn, err := listener.Accept()
	if _ = listener.Close(); err != nil {
		return
	}
	d, err := newDirect(ctx, conn, tls.Server, &tls.Config{
		Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true,
	})
	if err != nil {
		return
	}
	defer d.end(nil)
	late := time.AfterFunc(offerLasts, func() { d.end(nil) })
	shown, err := d.ReceiveMessage()
	if late.Stop() && err == nil && subtle.ConstantTimeCompare(shown, []byte(ticket)) == 1 {
		o.serve(d)
	}
}

// takeOffer calls a holder, from the machine that has the address own. The connection ends with ctx at the latest.
func takeOffer(ctx context.Context, own netip.Addr, offer nats.Header) (*direct, error) {
	// A holder elsewhere is not to make us call our own machine's services, or those of its link.
	address := offer.Get(addressHeader)
	if host := hostOf(address); !own.IsValid() || !host.IsGlobalUnicast() && (!host.IsLoopback() || !own.IsLoopback()) {
		return nil, errors.New("that is no address of another machine")
	}
	der, errText := base64.StdEncoding.DecodeString(offer.Get(certificateHeader))
	certificate, err := x509.ParseCertificate(der)
	if err = errors.Join(errText, err); err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: offerLasts}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	d, err := newDirect(ctx, conn, tls.Client, &tls.Config{
		RootCAs: pki.Pool([]*x509.Certificate{certificate}), ServerName: pki.HolderName, MinVersion: tls.VersionTLS13,
	})
	if err != nil {
		return nil, err
	}
	return d, d.SendMessage(ctx, []byte(offer.Get(ticketHeader)), nil)
}
