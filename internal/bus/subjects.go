// Package bus holds the subjects, the codec and the ways of connecting, asking and answering that every part of
// sublet shares.
package bus

import (
	"fmt"
	"strings"
)

// The stores.
const (
	FleetBucket = "fleet"
	// FleetStream is the stream behind the bucket, to which commits are published as batches.
	FleetStream   = "KV_" + FleetBucket
	BlobsBucket   = "blobs"
	EventsStream  = "EVENTS"
	SamplesStream = "SAMPLES"
	LogsStream    = "LOGS"
	SpansStream   = "SPANS"
	HistoryStream = "HISTORY"
	UsageBucket   = "usage"
	// LedgerKey is the usage bucket's only key.
	LedgerKey = "ledger"
	CIBucket  = "ci"
)

// Any stands for every member or caller in a subscription.
const Any = "*"

// Announce is where the active leader says that it lives.
const Announce = "sublet.leader"

// The verbs that the leader answers.
const (
	Apply      = "apply"
	Delete     = "delete"
	Task       = "task"
	Progress   = "progress"
	Results    = "results"
	Visitor    = "visitor"
	Holders    = "holders"
	Move       = "move"
	Pin        = "pin"
	Cordon     = "cordon"
	Set        = "set"
	Status     = "status"
	Members    = "members"
	Work       = "ps"
	Show       = "show"
	Why        = "why"
	Sched      = "sched"
	Settings   = "settings"
	Moves      = "moves"
	OneMove    = "verdict"
	Events     = "events"
	Spec       = "spec"
	Grant      = "grant"
	Roots      = "roots"
	Stores     = "stores"
	Identities = "identities"
	Invitation = "invitation"
	Admit      = "admit"
	Revoke     = "revoke"
	Revoked    = "revoked"
	Secret     = "secret"
	Contact    = "contact"
	Contacts   = "contacts"
	Secrets    = "secrets"
	Unseal     = "unseal"
	Accounting = "accounting"
	Shares     = "shares"
	Queue      = "queue"
	Reform     = "reform"
	Runners    = "runners"
	Runner     = "runner"
	Reach      = "reach"
	Vitals     = "vitals"
	Data       = "data"
	DataSets   = "data-sets"
)

// The verbs that the leader answers about the queue's plugins.
const (
	Plugin      = "plugin"
	Plugins     = "plugins"
	PluginQuery = "plugin-query"
	PluginSync  = "plugin-sync"
	Charges     = "charges"
)

// The verbs that the metrics collector answers.
const (
	Logs  = "logs"
	Trace = "trace"
	Items = "items"
)

// The verbs that the metrics collector answers from history.
const (
	Gained   = "gained"
	Use      = "use"
	Finished = "finished"
)

// The verbs by which the leader hears that a task's files were fetched, and who has filled their share of the store.
const (
	Fetched     = "fetched"
	StoreReport = "store-report"
)

// UnknownUsers is the verb by which a member has the leader check the names in its owner's terms.
const UnknownUsers = "unknown-users"

// Usage is the verb that the priority service answers.
const Usage = "usage"

// The verbs that the warm-pool service answers.
const (
	Pools = "pools"
	Jit   = "jit"
)

// The verbs that the registrar answers.
const (
	Invite  = "invite"
	Enrol   = "enrol"
	Renew   = "renew"
	Enforce = "enforce"
)

// Beat is the subject of a member's beats.
func Beat(member string) string { return "sublet.beat." + member }

// Sample is the subject of a member's samples.
func Sample(member string) string { return "sublet.sample." + member }

// Assign is the subject of a member's assignments.
func Assign(member string) string { return "sublet.assign." + member }

// API is the subject of a caller's requests.
func API(caller, verb string) string { return "sublet.api." + caller + "." + verb }

// Blob is the subject on which a caller asks a holder for chunks.
func Blob(caller, holder string) string { return "sublet.blob." + caller + "." + holder }

// Tunnel is the subject of what a caller sends through one tunnel to a member.
func Tunnel(caller, member, id string) string {
	return "sublet.tunnel." + caller + "." + member + "." + id
}

// TunnelInbox is the subject of what the member sends back.
func TunnelInbox(caller, member, id string) string {
	return Inbox(caller) + ".tunnel." + member + "." + id
}

// Event is the subject of one kind of event.
func Event(kind string) string { return "sublet.event." + kind }

// Span is the subject of a caller's spans.
func Span(caller string) string { return "sublet.span." + caller }

// History is the subject of one part of the collector's history.
func History(part string) string { return "sublet.history." + part }

func logPrefix(member string) string { return "sublet.log." + member + "." }

// MemberLogs matches everything that a member's guests print.
func MemberLogs(member string) string { return logPrefix(member) + ">" }

// KeyspaceLogs matches everything that a keyspace's guests print.
func KeyspaceLogs(keyspace string) string { return logPrefix(Any) + keyspace + ".>" }

// StoredLogs matches the headers of a member's output, which the stream sends back once it has stored each piece.
func StoredLogs(member string) string { return "sublet.stored." + member + ".>" }

// Log is the subject of one replica's output. The serial keeps it apart from an earlier program of the same name.
func Log(member, keyspace, name string, serial uint64, index string) string {
	return fmt.Sprintf("%s%s.%s.%d.%s", logPrefix(member), keyspace, name, serial, index)
}

// The headers of a piece of output, whose body is raw.
const (
	LogStreamHeader  = "Sublet-Stream"
	LogAttemptHeader = "Sublet-Attempt"
	LogStepHeader    = "Sublet-Step"
	LogRunHeader     = "Sublet-Run"
	LogOffsetHeader  = "Sublet-Offset"
)

// Key is the subject to which a key of the fleet document is written.
func Key(key string) string { return "$KV." + FleetBucket + "." + key }

// Inbox is the prefix of the subjects on which a caller gets its replies.
func Inbox(caller string) string { return "_INBOX." + caller }

// BlobInbox is the part of a caller's inbox to which one holder may write.
func BlobInbox(caller, holder string) string { return Inbox(caller) + ".blob." + holder }

// Sender returns the member or caller that a subject names. The bus lets nobody else publish there.
func Sender(subject string) string {
	if tokens := strings.SplitN(subject, ".", 4); len(tokens) >= 3 {
		return tokens[2]
	}
	return ""
}
