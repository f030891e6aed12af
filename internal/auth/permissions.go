package auth

import (
	"github.com/nats-io/jwt/v2"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
)

// permissions lists what an identity may publish and subscribe to.
func permissions(name string) jwt.Permissions {
	const rest = ".>"
	allow := func(publish, subscribe []string) jwt.Permissions {
		return jwt.Permissions{Pub: jwt.Permission{Allow: publish}, Sub: jwt.Permission{Allow: append(subscribe, bus.Inbox(name)+rest)}}
	}
	// A service answers only into inboxes, so no reply subject can aim it at a store.
	const inboxes, discovery = "_INBOX.>", "$SRV.>"
	switch name {
	case fleet.Admin:
		return jwt.Permissions{}
	case fleet.Leader:
		return allow(
			[]string{"$JS.API.>", "$JS.FC.>", bus.Key(">"), bus.Event(">"), bus.Assign(bus.Any), bus.Announce, bus.Span(name), inboxes},
			[]string{bus.API(bus.Any, bus.Any), bus.Beat(bus.Any), bus.Sample(bus.Any), bus.Announce, discovery},
		)
	case fleet.Metrics:
		return allow(
			[]string{"$JS.API.>", "$JS.ACK.>", "$JS.FC.>", "$O." + bus.BlobsBucket + rest, bus.API(name, bus.Grant), bus.API(name, bus.Roots), inboxes},
			[]string{bus.API(bus.Any, bus.Logs), bus.API(bus.Any, bus.Trace), bus.Blob(bus.Any, fleet.Store), discovery},
		)
	}
	// A member has no general right to reply: by asking itself, it could then publish anywhere.
	return allow(
		[]string{
			bus.Beat(name), bus.Sample(name), bus.Span(name), bus.MemberLogs(name), bus.API(name, bus.Spec),
			bus.Blob(name, bus.Any), bus.BlobInbox(bus.Any, name) + rest,
		},
		[]string{bus.Assign(name), bus.Blob(bus.Any, name)},
	)
}
