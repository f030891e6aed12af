// Package fleet holds the fleet document in memory, with the rules for what may be in it.
//
// It does no I/O and reads no clock. Records are never changed in place: an edit replaces the
// record with a changed copy, so one that has been handed out can be read from any goroutine.
package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Format is the layout of the document that this release writes.
const Format = 1

// HeadKey is the key that ends every commit.
const HeadKey = "head"

// SharesID is the id of the one table of fair shares.
const SharesID = "fair"

const settingsKey = "settings"

// Document is the fleet's stored state, indexed. Read it through its tables and change it through their Put, Edit and Delete.
type Document struct {
	Head        *pb.Head
	Members     Table[*pb.Member]
	Programs    Table[*pb.Program]
	Tasks       Table[*pb.Task]
	Recipes     Table[*pb.Recipe]
	Results     Table[*pb.Results]
	Specs       Table[*pb.Spec]
	Placements  Table[*pb.Placement]
	Moves       Table[*pb.Move]
	Groups      Table[*pb.Group]
	Accounts    Table[*pb.Account]
	Shares      Table[*pb.FairShares]
	Pools       Table[*pb.Pool]
	Receipts    Table[*pb.Receipt]
	Outboxes    Table[*pb.Outbox]
	Identities  Table[*pb.Identity]
	Invitations Table[*pb.Invitation]
	Secrets     Table[*pb.Secret]

	Find Finder
	// PerMember is the most placements that a member may have. Only a simulation changes it.
	PerMember int

	stored   *pb.Settings
	settings Settings
	index    indexes
	journal  journal
}

// New returns an empty document.
func New(head *pb.Head) *Document {
	d := &Document{Head: head, PerMember: MaxPerMember, stored: &pb.Settings{}, settings: DefaultSettings(), index: newIndexes(), journal: journal{}}
	d.Find = Finder{d}
	d.Members.init(d.journal, "member", (*pb.Member).GetName, d.memberChanged)
	d.Programs.init(d.journal, "program", ProgramID, d.programChanged)
	d.Tasks.init(d.journal, "task", TaskID, d.taskChanged)
	d.Recipes.init(d.journal, "recipe", RecipeID, d.recipeChanged)
	d.Results.init(d.journal, "result", ResultsID, d.resultsChanged)
	d.Specs.init(d.journal, "spec", (*pb.Spec).GetId, d.specChanged)
	d.Placements.init(d.journal, "placement", PlacementID, d.placementChanged)
	d.Moves.init(d.journal, "move", (*pb.Move).GetId, d.moveChanged)
	d.Groups.init(d.journal, "group", GroupID, nil)
	d.Accounts.init(d.journal, "account", (*pb.Account).GetName, d.accountChanged)
	d.Shares.init(d.journal, "shares", func(*pb.FairShares) string { return SharesID }, nil)
	d.Pools.init(d.journal, "pool", PoolID, nil)
	d.Receipts.init(d.journal, "receipt", (*pb.Receipt).GetKey, nil)
	d.Outboxes.init(d.journal, "outbox", OutboxID, nil)
	d.Identities.init(d.journal, "identity", IdentityID, nil)
	d.Invitations.init(d.journal, "invitation", (*pb.Invitation).GetId, nil)
	d.Secrets.init(d.journal, "secret", SecretID, nil)
	return d
}

// Load adds one stored key, without counting it as a change. decode fills in the record.
// Keys of unknown kinds are left alone, since a later release may have written them.
func (d *Document) Load(key string, decode func(proto.Message) error) error {
	var err error
	switch kind, _, _ := strings.Cut(key, "."); kind {
	case settingsKey:
		if err = decode(d.stored); err == nil {
			d.settings = DefaultSettings().withStored(d.stored.GetValues())
		}
	case d.Members.kind:
		err = d.Members.load(&pb.Member{}, decode)
	case d.Programs.kind:
		err = d.Programs.load(&pb.Program{}, decode)
	case d.Tasks.kind:
		err = d.Tasks.load(&pb.Task{}, decode)
	case d.Recipes.kind:
		err = d.Recipes.load(&pb.Recipe{}, decode)
	case d.Results.kind:
		err = d.Results.load(&pb.Results{}, decode)
	case d.Specs.kind:
		err = d.Specs.load(&pb.Spec{}, decode)
	case d.Placements.kind:
		err = d.Placements.load(&pb.Placement{}, decode)
	case d.Moves.kind:
		err = d.Moves.load(&pb.Move{}, decode)
	case d.Groups.kind:
		err = d.Groups.load(&pb.Group{}, decode)
	case d.Accounts.kind:
		err = d.Accounts.load(&pb.Account{}, decode)
	case d.Shares.kind:
		err = d.Shares.load(&pb.FairShares{}, decode)
	case d.Pools.kind:
		err = d.Pools.load(&pb.Pool{}, decode)
	case d.Receipts.kind:
		err = d.Receipts.load(&pb.Receipt{}, decode)
	case d.Outboxes.kind:
		err = d.Outboxes.load(&pb.Outbox{}, decode)
	case d.Identities.kind:
		err = d.Identities.load(&pb.Identity{}, decode)
	case d.Invitations.kind:
		err = d.Invitations.load(&pb.Invitation{}, decode)
	case d.Secrets.kind:
		err = d.Secrets.load(&pb.Secret{}, decode)
	}
	if err != nil {
		return fmt.Errorf("key %s of the fleet document: %w", key, err)
	}
	return nil
}

// Settings returns the settings in force.
func (d *Document) Settings() Settings { return d.settings }

// Set changes settings, all or none.
func (d *Document) Set(values map[string]string) error {
	next, err := d.settings.With(values)
	if err != nil {
		return err
	}
	if next == d.settings {
		return nil
	}
	stored := &pb.Settings{Values: map[string]string{}}
	maps.Copy(stored.Values, d.stored.GetValues())
	for name := range values {
		stored.Values[name] = next.Text(name)
	}
	d.settings, d.stored = next, stored
	d.journal[settingsKey] = stored
	// Some of them travel in assignments.
	for name := range d.Members.rows {
		d.index.touchedMembers.Add(name)
	}
	return nil
}

// Change is one key to write. A nil Record removes it.
type Change struct {
	Key    string
	Record proto.Message
}

type journal map[string]proto.Message

// Pending counts the keys changed since the last Flush.
func (d *Document) Pending() int { return len(d.journal) + len(d.index.unusedSpecs) }

// Flush returns what has changed, each key once and in order, and drops specs that nothing uses.
func (d *Document) Flush() []Change {
	for id := range d.index.unusedSpecs {
		d.Specs.Delete(id)
	}
	clear(d.index.unusedSpecs)
	changes := make([]Change, 0, len(d.journal)+1)
	for _, key := range slices.Sorted(maps.Keys(d.journal)) {
		changes = append(changes, Change{key, d.journal[key]})
	}
	clear(d.journal)
	return changes
}

// Qualify joins a keyspace and a name into a program's id.
func Qualify(keyspace, name string) string { return keyspace + "." + name }

// ProgramID is a program's id in its table.
func ProgramID(p *pb.Program) string { return Qualify(p.GetKeyspace(), p.GetName()) }

// ProgramOf is the id of the program that a placement belongs to.
func ProgramOf(p *pb.Placement) string { return Qualify(p.GetKeyspace(), p.GetProgram()) }

// ReplicaID is the id of a program's placement with this index.
func ReplicaID(programID string, index uint32) string {
	return programID + "." + strconv.FormatUint(uint64(index), 10)
}

// SplitReplicaID undoes ReplicaID and Qualify. No name has a dot.
func SplitReplicaID(id string) (keyspace, name string, index uint32) {
	keyspace, id, _ = strings.Cut(id, ".")
	name, id, _ = strings.Cut(id, ".")
	number, _ := strconv.ParseUint(id, 10, 32)
	return keyspace, name, uint32(number)
}

// PlacementID is a placement's id in its table.
func PlacementID(p *pb.Placement) string { return ReplicaID(ProgramOf(p), p.GetIndex()) }

// OutboxID is an outbox's id in its table.
func OutboxID(o *pb.Outbox) string { return strconv.FormatUint(o.GetVersion(), 10) }

// CompareMoves orders moves oldest first.
func CompareMoves(a, b *pb.Move) int {
	return cmp.Or(cmp.Compare(len(a.GetId()), len(b.GetId())), cmp.Compare(a.GetId(), b.GetId()))
}
