// Package fleet holds the fleet document in memory, with the rules for what may be in it.
//
// It does no I/O and reads no clock. Records are never changed in place: an edit replaces the
// record with a changed copy, so one that has been handed out can be read from any goroutine.
package fleet

import (
	"fmt"
	"maps"
	"slices"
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

// Document is the fleet's stored state, indexed. Read it through its tables and change it through their Put,
// Edit and Delete.
type Document struct {
	Head          *pb.Head
	Members       Table[*pb.Member]
	Programs      Table[*pb.Program]
	Tasks         Tasks
	Recipes       Table[*pb.Recipe]
	Results       Results
	Specs         Table[*pb.Spec]
	Placements    Table[*pb.Placement]
	Moves         Table[*pb.Move]
	Groups        Table[*pb.Group]
	Accounts      Accounts
	Shares        Table[*pb.FairShares]
	Pools         Table[*pb.Pool]
	Receipts      Table[*pb.Receipt]
	Outboxes      Table[*pb.Outbox]
	Identities    Table[*pb.Identity]
	Invitations   Table[*pb.Invitation]
	Secrets       Table[*pb.Secret]
	Contacts      Table[*pb.Contact]
	Notifications Table[*pb.Notification]
	DataSets      Table[*pb.DataSet]
	Plugins       Table[*pb.Plugin]
	PluginData    Table[*pb.PluginData]

	Ledger   Ledger
	Holdings Holdings
	Find     Finder
	// PerMember is the most placements that a member may have. Only a simulation changes it.
	PerMember int

	stored   *pb.Settings
	settings Settings
	index    indexes
	journal  journal
	loaders  map[string]loader
}

// New returns an empty document.
func New(head *pb.Head) *Document {
	d := &Document{Head: head, PerMember: MaxPerMember, stored: &pb.Settings{}, settings: DefaultSettings()}
	d.journal, d.loaders, d.Find = journal{}, map[string]loader{}, Finder{d}
	d.loaders[settingsKey] = loader{d.stored, func(record proto.Message) {
		d.stored = record.(*pb.Settings)
		d.settings = DefaultSettings().withStored(d.stored.GetValues())
	}}
	d.Ledger = Ledger{d, map[string]Bookings{}, map[string]map[string]int{}, func(string) {}}
	d.Holdings = Holdings{holdings: map[string]Holding{}, tasks: map[string]map[string]*TaskWeight{}}
	d.Tasks = Tasks{active: Set{}, admitted: Set{}, keys: map[string]string{}, dependents: multimap{}, runners: multimap{}}
	d.Results, d.Accounts.of = Results{holdings: &d.Holdings, pages: multimap{}, outputs: map[string]int{}}, multimap{}
	d.index = indexes{
		doc: d, onMember: multimap{}, ofProgram: multimap{}, companions: multimap{}, followers: multimap{},
		movesOf:   multimap{},
		specUsers: multimap{}, everywhere: Set{}, background: Set{}, unusedSpecs: Set{},
		touchedPrograms: Set{}, touchedMembers: Set{}, touchedReplicas: multimap{},
	}
	d.Members.init(d, "member", (*pb.Member).GetName, d.index.memberChanged)
	d.Programs.init(d, "program", ProgramID, d.index.programChanged)
	d.Tasks.init(d, "task", TaskID, d.index.taskChanged)
	d.Recipes.init(d, "recipe", RecipeID, d.Holdings.recipeChanged)
	d.Results.init(d, "result", ResultsID, d.Results.changed)
	d.Specs.init(d, "spec", (*pb.Spec).GetId, d.Holdings.specChanged)
	d.Placements.init(d, "placement", PlacementID, d.index.placementChanged)
	d.Moves.init(d, "move", (*pb.Move).GetId, d.index.moveChanged)
	d.Groups.init(d, "group", GroupID, nil)
	d.Accounts.init(d, "account", (*pb.Account).GetName, d.Accounts.changed)
	d.Shares.init(d, "shares", func(*pb.FairShares) string { return SharesID }, nil)
	d.Pools.init(d, "pool", PoolID, nil)
	d.Receipts.init(d, "receipt", (*pb.Receipt).GetKey, nil)
	d.Outboxes.init(d, "outbox", OutboxID, nil)
	d.Identities.init(d, "identity", IdentityID, nil)
	d.Invitations.init(d, "invitation", (*pb.Invitation).GetId, nil)
	d.Contacts.init(d, "contact", (*pb.Contact).GetUser, nil)
	d.Notifications.init(d, "notification", (*pb.Notification).GetId, nil)
	d.Secrets.init(d, "secret", SecretID, nil)
	d.DataSets.init(d, "data", DataSetID, nil)
	d.Plugins.init(d, "plugin", (*pb.Plugin).GetName, nil)
	d.PluginData.init(d, "plugin-data", (*pb.PluginData).GetName, nil)
	return d
}

// loader takes in the stored records of one kind, which have the type of like.
type loader struct {
	like proto.Message
	add  func(proto.Message)
}

func (d *Document) loaderOf(key string) loader {
	kind, _, _ := strings.Cut(key, ".")
	return d.loaders[kind]
}

// Blank returns an empty record of the type that a key holds.
// It is nil for a key of an unknown kind, which a later release may have written.
func (d *Document) Blank(key string) proto.Message {
	if like := d.loaderOf(key).like; like != nil {
		return like.ProtoReflect().New().Interface()
	}
	return nil
}

// Add takes in a stored record that came from Blank, without counting it as a change.
func (d *Document) Add(key string, record proto.Message) { d.loaderOf(key).add(record) }

// Load adds one stored key, unless its kind is unknown. decode fills in the record.
func (d *Document) Load(key string, decode func(proto.Message) error) error {
	record := d.Blank(key)
	if record == nil {
		return nil
	}
	if err := decode(record); err != nil {
		return fmt.Errorf("key %s of the fleet document: %w", key, err)
	}
	d.Add(key, record)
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
