package fleet

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"
)

// Table holds the records of one kind, and notes each change for the next commit.
type Table[R proto.Message] struct {
	kind    string
	rows    map[string]R
	id      func(R) string
	changed func(before, after R)
	journal journal
	// sorted is nil until it is asked for, and again once an id has come or gone.
	sorted []string
}

func (t *Table[R]) init(d *Document, kind string, id func(R) string, changed func(before, after R)) {
	*t = Table[R]{kind: kind, rows: map[string]R{}, id: id, changed: changed, journal: d.journal}
	var none R
	d.loaders[kind] = loader{none, func(record proto.Message) { t.set(id(record.(R)), record.(R)) }}
}

// Get returns a record, or nil.
func (t *Table[R]) Get(id string) R { return t.rows[id] }

// Len counts the records.
func (t *Table[R]) Len() int { return len(t.rows) }

// IDs returns every id, sorted.
func (t *Table[R]) IDs() []string { return slices.Clone(t.ids()) }

func (t *Table[R]) ids() []string {
	if t.sorted == nil {
		t.sorted = slices.Sorted(maps.Keys(t.rows))
	}
	return t.sorted
}

// All returns every record, sorted by id.
func (t *Table[R]) All() []R { return t.pick(t.ids()) }

func (t *Table[R]) pick(ids []string) []R {
	rows := make([]R, len(ids))
	for i, id := range ids {
		rows[i] = t.rows[id]
	}
	return rows
}

// Put stores a record, which the caller must not change afterwards. Storing an equal one is no change.
func (t *Table[R]) Put(record R) {
	id := t.id(record)
	if old, ok := t.rows[id]; ok && proto.Equal(old, record) {
		return
	}
	t.set(id, record)
	t.journal[t.kind+"."+id] = record
}

// Edit replaces the current version of a record with a changed copy, and returns that.
func (t *Table[R]) Edit(record R, change func(R)) R {
	edited := proto.CloneOf(t.rows[t.id(record)])
	change(edited)
	t.Put(edited)
	return edited
}

// Delete removes a record, if it is there.
func (t *Table[R]) Delete(id string) {
	old, ok := t.rows[id]
	if !ok {
		return
	}
	delete(t.rows, id)
	t.journal[t.kind+"."+id], t.sorted = nil, nil
	if t.changed != nil {
		var none R
		t.changed(old, none)
	}
}

func (t *Table[R]) set(id string, record R) {
	old, known := t.rows[id]
	if t.rows[id] = record; !known {
		t.sorted = nil
	}
	if t.changed != nil {
		t.changed(old, record)
	}
}
