package tunnel

import (
	"encoding/binary"

	"github.com/sublet/sublet/internal/bus"
)

// kind is a use of tunnels, with its subjects and bounds.
type kind struct {
	subject, inbox func(caller, server, id string) string
	// window is the most that one tunnel has on its way or unread, in each direction.
	window int
	// The tunnels that one server has open, in all and to one caller.
	maxOpen, maxPerCaller int
	what                  string
}

var (
	toGuests = kind{bus.Tunnel, bus.TunnelInbox, 512 << 10, 128, 64, "commands and connections"}
	// This window fills a link of 1 Gb/s whose round trip takes 250 ms.
	toHolders = kind{
		func(caller, holder, _ string) string { return bus.Blob(caller, holder) },
		func(caller, holder, id string) string { return bus.BlobInbox(caller, holder) + "." + id },
		32 << 20, 8192, 128, "transfers",
	}
)

type op byte

const (
	opOpen op = iota + 1
	opFrame
	opNote
	opPing
	opClose
)

// header starts every message but a refusal. The bus's own headers would take a twentieth of a slow link.
type header struct {
	op      op
	channel Channel
	// The frames that its sender has sent and taken. So even a ping shows a gap, and makes up for a lost one.
	sent, taken uint32
}

const version, headerBytes = 1, 11

func (h header) append(to []byte) []byte {
	to = append(to, version, byte(h.op), byte(h.channel))
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(to, h.sent), h.taken)
}

func parse(data []byte) (h header, body []byte, ok bool) {
	if len(data) < headerBytes || data[0] != version {
		return header{}, nil, false
	}
	h = header{op(data[1]), Channel(data[2]), binary.BigEndian.Uint32(data[3:]), binary.BigEndian.Uint32(data[7:])}
	return h, data[headerBytes:], true
}
