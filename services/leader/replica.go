package leader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// For each page the server goes through all of the stream's keys, so a large document is followed less closely.
	followEvery, followPerKey     = 250 * time.Millisecond, 20 * time.Microsecond
	keysPerRead, bytesPerKeysRead = 5000, 4 << 20
	// buildEvery keeps a standby from adding to the load that makes a living leader's announcements late.
	buildEvery = 20 * time.Second
	// operationHeader marks the removal of a key, as the bucket's own clients do.
	operationHeader = "KV-Operation"
)

var errBehind = errors.New("the document did not load in full")

// replica is a standby's copy of the bucket, so that a takeover has only the last moments left to read.
//
// It reads the stream in pages and makes no consumer, which would need the servers to elect a leader for that too. The
// stream holds only each key's latest value, so one that changes often is read only once in a while. A copy that has
// reached a head is whole if that head is still the stream's last: whatever it missed was replaced by something later.
type replica struct {
	mu sync.Mutex
	copied
}

type copied struct {
	// revision is how far the stream has been read. The stream is known by its fleet's incarnation and the connection.
	revision, floor uint64
	incarnation     string
	reconnects      uint64
	entries         map[string]entry
	// doc is nil until it is built, and again once an entry has changed.
	doc *fleet.Document
}

// entry is a key's value, or the marker of its removal.
type entry struct {
	revision uint64
	removed  bool
	data     []byte
	// record is nil for a kind that only a later release knows. damage matters only if the value is never replaced.
	record proto.Message
	damage error
}

// follow keeps the copy current until ctx ends, and builds the document whenever a takeover is likely.
// Nothing hangs on its success, since a takeover reads whatever is missing.
func (r *replica) follow(ctx context.Context, js jetstream.JetStream, likely wake.Signal) {
	var builtAt time.Time
	for pause := followEvery; ; {
		build := false
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		case <-likely:
			if time.Since(builtAt) < buildEvery {
				continue
			}
			build, builtAt = true, time.Now()
		}
		r.mu.Lock()
		if head, revision, err := currentHead(ctx, js.Conn()); err == nil && head.GetFormat() <= fleet.Format {
			if r.catchUp(ctx, js, head, revision) == nil && build {
				_, _ = r.document() // The takeover reports the damage.
			}
		}
		pause = max(followEvery, time.Duration(len(r.entries))*followPerKey)
		r.mu.Unlock()
	}
}

// take reads through a head, and hands over the document with each key's bytes. The copy is empty afterwards.
func (r *replica) take(ctx context.Context, js jetstream.JetStream, head *pb.Head, revision uint64,
) (doc *fleet.Document, stored compaction, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.catchUp(ctx, js, head, revision); err != nil {
		return nil, stored, err
	}
	if doc, err = r.document(); err != nil {
		return nil, stored, err
	}
	doc.Head, stored.live = head, make(map[string][]byte, len(r.entries))
	for key, e := range r.entries {
		stored.note(key, e.data, e.removed)
	}
	r.copied = copied{}
	return doc, stored, nil
}

// catchUp reads through a head that the stream's leader has shown.
func (c *copied) catchUp(ctx context.Context, js jetstream.JetStream, head *pb.Head, revision uint64) error {
	// While the bus was away its store may have been replaced by an older one, whose sequences mean something else.
	if reconnects := js.Conn().Stats().Reconnects; c.entries == nil || reconnects != c.reconnects ||
		head.GetIncarnation() != c.incarnation || revision < c.revision {
		*c = copied{incarnation: head.GetIncarnation(), reconnects: reconnects, entries: map[string]entry{}}
	}
	// Every live key has been written again since the floor. The marker of one that was not may be purged already.
	if floor := head.GetFloor(); floor > c.floor {
		maps.DeleteFunc(c.entries, func(_ string, e entry) bool { return e.revision < floor })
		c.floor, c.revision, c.doc = floor, max(c.revision, floor-1), nil
	}
	for progressedAt := time.Now(); c.revision < revision; {
		before := c.revision
		if err := c.readPage(ctx, js, revision); err != nil {
			return err
		}
		// Any server may answer, and one that is behind has nothing yet.
		if c.revision > before {
			progressedAt = time.Now()
		} else if time.Since(progressedAt) > commitTimeout || !bus.Pause(ctx, standbyTick/10) {
			return errors.Join(errBehind, ctx.Err())
		}
	}
	return nil
}

func (c *copied) readPage(ctx context.Context, js jetstream.JetStream, through uint64) error {
	ctx, cancel := whileConnected(ctx, js.Conn(), commitTimeout)
	defer cancel()
	var msgs []*jetstream.RawStreamMsg
	// The bus may give the request to a server that has just died, and then nobody answers.
	err := bus.Retry(ctx, bus.FirstTry, func(ctx context.Context) (err error) {
		msgs, err = bus.Read(ctx, js, bus.Page{
			Stream: bus.FleetStream, Subject: ">", After: c.revision, Messages: keysPerRead, MaxBytes: bytesPerKeysRead,
		})
		return err
	})
	if err == nil && js.Conn().Stats().Reconnects != c.reconnects {
		err = errBehind
	}
	if err == nil {
		c.addPage(msgs, through)
	}
	return err
}

func (c *copied) addPage(msgs []*jetstream.RawStreamMsg, through uint64) {
	kinds, previous := fleet.New(nil), uint64(0)
	for _, msg := range msgs {
		// Each names the one before it in its page, which shows when one was lost on the way.
		if msg.Header.Get(jetstream.LastSequenceHeader) != strconv.FormatUint(previous, 10) {
			return
		}
		if previous, c.revision = msg.Sequence, min(msg.Sequence, through); msg.Sequence >= through {
			return
		}
		key := strings.TrimPrefix(msg.Subject, bus.Key(""))
		if key == fleet.HeadKey {
			continue
		}
		e := entry{revision: msg.Sequence, removed: msg.Header.Get(operationHeader) != "", data: msg.Data}
		if record := kinds.Blank(key); record != nil && !e.removed {
			e.record, e.damage = record, bus.Decode(msg.Data, record)
		}
		c.entries[key], c.doc = e, nil
	}
}

// document indexes the records in the order of their writing, and so is the same however long they were followed.
func (c *copied) document() (*fleet.Document, error) {
	if c.doc != nil {
		return c.doc, nil
	}
	type written struct {
		revision uint64
		key      string
		record   proto.Message
	}
	records := make([]written, 0, len(c.entries))
	for key, e := range c.entries {
		if e.damage != nil {
			return nil, fmt.Errorf("key %s of the fleet document: %w", key, e.damage)
		}
		if e.record != nil {
			records = append(records, written{e.revision, key, e.record})
		}
	}
	slices.SortFunc(records, func(a, b written) int { return cmp.Compare(a.revision, b.revision) })
	c.doc = fleet.New(nil)
	for _, w := range records {
		c.doc.Add(w.key, w.record)
	}
	return c.doc, nil
}
