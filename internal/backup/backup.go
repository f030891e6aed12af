// Package backup writes a running fleet to one file, and makes a home from such a file.
//
// The file is a zip archive:
//
//	backup.json            a [Manifest]
//	home/…                 the keys, and how the bus was run
//	stores/NAME/entries    a bucket's keys and values, as JSON, one a line
//	stores/NAME/snapshot   a stream, as the server exports it
//	stores/NAME/objects/…  an object store's objects, each with its metadata beside it
package backup

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Format is the layout that this release writes.
const Format = 1

const (
	manifestFile = "backup.json"
	metaSuffix   = ".json"
	// JetStream names a bucket's stream so.
	bucketPrefix, objectsPrefix = "KV_", "OBJ_"
)

// Manifest describes a backup.
type Manifest struct {
	Format  int       `json:"format"`
	Release string    `json:"release"`
	TakenAt time.Time `json:"taken_at"`
	// Version is the fleet document's.
	Version uint64  `json:"version"`
	Stores  []Store `json:"stores"`
}

// Store is one stream or bucket.
type Store struct {
	Config jetstream.StreamConfig `json:"config"`
	// State goes with a snapshot.
	State json.RawMessage `json:"state,omitempty"`
}

func (s Store) path(name string) string { return "stores/" + s.Config.Name + "/" + name }

func (s Store) bucket() (string, bool) { return strings.CutPrefix(s.Config.Name, bucketPrefix) }

func (s Store) objects() (string, bool) { return strings.CutPrefix(s.Config.Name, objectsPrefix) }

type entry struct {
	Key   string `json:"key"`
	Value []byte `json:"value"`
}
