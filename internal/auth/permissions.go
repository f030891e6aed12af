package auth

import (
	"github.com/nats-io/jwt/v2"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
)

// role is a kind of identity. A service's role is its name.
type role string

const (
	adminRole      role = fleet.Admin
	memberRole     role = "member"
	userRole       role = "user"
	serverRole     role = "server"
	invitationRole role = "invitation"
)

var roles = []role{
	adminRole, memberRole, userRole, serverRole, invitationRole, fleet.Leader, fleet.Metrics, fleet.Priority,
	fleet.WarmPool, fleet.Registrar, fleet.Dashboard,
}

// permissions lists what a role may publish and subscribe to.
// Which verbs a caller may use is the leader's to say as well.
func (r role) permissions() jwt.Permissions {
	// The server puts each identity's own name in place of this.
	const name, rest = "{{name()}}", ".>"
	allow := func(publish []string, subscribe ...string) jwt.Permissions {
		return jwt.Permissions{
			Pub: jwt.Permission{Allow: publish}, Sub: jwt.Permission{Allow: append(subscribe, bus.Inbox(name)+rest)},
		}
	}
	asks := func(verbs ...string) (subjects []string) {
		for _, verb := range verbs {
			subjects = append(subjects, bus.API(name, verb))
		}
		return subjects
	}
	// A service answers only into inboxes, so no reply subject can aim it at a store.
	const inboxes, discovery = "_INBOX.>", "$SRV.>"
	switch r {
	case fleet.Leader:
		return allow(
			[]string{
				"$JS.API.>", "$JS.FC.>", bus.Key(">"), bus.Event(">"), bus.Assign(bus.Any), bus.Announce, bus.Span(name), inboxes,
			},
			bus.API(bus.Any, bus.Any), bus.Beat(bus.Any), bus.Sample(bus.Any), bus.Announce, discovery,
		)
	case fleet.Metrics:
		return allow(
			append(asks(bus.Grant, bus.Roots, bus.StoreReport, bus.Pools, bus.Vitals, bus.Reach),
				"$JS.API.>", "$JS.ACK.>", "$JS.FC.>", "$O."+bus.BlobsBucket+rest, bus.History(bus.Any), inboxes),
			bus.API(bus.Any, bus.Gained), bus.API(bus.Any, bus.Use), bus.API(bus.Any, bus.Finished),
			bus.API(bus.Any, bus.Logs), bus.API(bus.Any, bus.Trace), bus.API(bus.Any, bus.Items),
			bus.Blob(bus.Any, fleet.Store), discovery,
		)
	case fleet.Priority:
		const ledger, usageStream = "$KV." + bus.UsageBucket + "." + bus.LedgerKey, "KV_" + bus.UsageBucket
		return allow(
			append(asks(bus.Accounting, bus.Shares), ledger, "$JS.API.STREAM.INFO."+usageStream,
				"$JS.API.DIRECT.GET."+usageStream+"."+ledger,
				"$JS.API.STREAM.INFO."+bus.EventsStream, "$JS.API.DIRECT.GET."+bus.EventsStream, inboxes),
			bus.API(bus.Any, bus.Usage), discovery,
		)
	case fleet.WarmPool:
		const records, ciStream = "$KV." + bus.CIBucket + ".*", "KV_" + bus.CIBucket
		return allow(
			append(asks(bus.Runners, bus.Runner, bus.Reach), records, "$JS.API.STREAM.INFO."+ciStream,
				"$JS.API.DIRECT.GET."+ciStream+"."+records, inboxes),
			bus.API(bus.Any, bus.Pools), bus.API(bus.Any, bus.Jit), bus.Event("pool.>"), bus.Event("task.>"), discovery,
		)
	case fleet.Registrar:
		return allow(
			append(asks(bus.Invitation, bus.Admit, bus.Revoked), "$SRV.PING.>", inboxes),
			bus.API(bus.Any, bus.Invite), bus.API(bus.Any, bus.Enrol), bus.API(bus.Any, bus.Renew),
			bus.API(bus.Any, bus.Enforce),
			bus.Event("identity.revoked"), discovery,
		)
	case fleet.Dashboard:
		return allow(append(delegated(), inboxes), bus.API(bus.Any, bus.SignIn), bus.DashboardInbox(bus.Any)+rest,
			bus.OwnerInbox(bus.Any, bus.Any)+rest, discovery)
	case memberRole:
		// A member has no general right to reply: by asking itself, it could then publish anywhere.
		return allow(
			append(asks(bus.Spec, bus.Unseal, bus.Results, bus.Visitor, bus.Holders,
				bus.UnknownUsers, bus.Status, bus.Members, bus.Cordon, bus.Revoke, bus.Enforce, bus.Jit),
				bus.Beat(name), bus.Sample(name), bus.Span(name), bus.MemberLogs(name), bus.Blob(name, ">"),
				bus.BlobInbox(bus.Any, name)+rest,
				bus.TunnelInbox(bus.Any, name, bus.Any), bus.OwnerInbox(bus.Any, name)+rest),
			bus.Assign(name), bus.Blob(bus.Any, name), bus.StoredLogs(name), bus.Tunnel(bus.Any, name, bus.Any),
			bus.Owner(bus.Any, name),
		)
	case userRole:
		// As a holder, a user is named together with a layer. The token more keeps members' subjects out of reach.
		const holder = name + "." + bus.Any
		permissions := allow(
			append(asks(bus.Any), bus.Blob(name, bus.Any), bus.Tunnel(name, bus.Any, bus.Any), bus.Owner(name, bus.Any),
				bus.BlobInbox(bus.Any, holder)+rest),
			bus.Blob(bus.Any, holder),
		)
		// The registrar takes the bus's word that whoever asks for a certificate is a server.
		permissions.Pub.Deny = asks(bus.Renew)
		return permissions
	case serverRole:
		return allow(asks(bus.Renew))
	}
	return allow(asks(bus.Enrol))
}

// delegated lists what the dashboard may send in any user's name, to be judged as if that user had sent it.
// It is only what its pages need, so a fault in them can neither submit work, enter a guest nor invite anyone.
func delegated() []string {
	subjects := []string{bus.Owner(bus.Any, bus.Any)}
	for _, verb := range []string{
		bus.WhoAmI, bus.Status, bus.Members, bus.Work, bus.Show, bus.Why, bus.Queue, bus.Events, bus.OneMove,
		bus.Logs, bus.Trace, bus.Items, bus.Gained, bus.Use, bus.Usage, bus.Pools, bus.Task, bus.Results,
	} {
		subjects = append(subjects, bus.API(bus.Any, verb))
	}
	return subjects
}
