package leader

import (
	"context"
	"maps"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
)

// A removed key leaves a marker, and markers must not simply expire. The server keeps no record of dropping a value
// that a newer one replaced; it works that out again after a crash. With the marker gone, the key's last value
// comes back (seen with nats-server 2.15.3): a finished move, say, whose source directory has been deleted.
//
// So markers stay until they outnumber the live keys. Then every live key is written again, the head's floor is raised
// to the first of those writes, and all below it is purged. Loading ignores whatever lies below the floor.
const (
	minMarkers      = 1000
	keysPerRewrite  = 400
	bytesPerRewrite = 1 << 20
)

// compaction is what the store needs to know to drop markers.
type compaction struct {
	// live holds every key's stored bytes, those of kinds that only a later release knows included.
	live    map[string][]byte
	markers int
	// floor is nonzero while the keys in stale are still to be written again.
	floor uint64
	stale []string
}

func (c *compaction) note(key string, data []byte, removed bool) {
	if c.live == nil {
		c.live = map[string][]byte{}
	}
	if c.live[key] = data; removed {
		delete(c.live, key)
		c.markers++
	}
}

// compact does one commit's worth of the work, if any is due, so that decisions go on in between.
func (s *store) compact(ctx context.Context) error {
	c := &s.compaction
	if c.floor == 0 {
		if c.markers < max(minMarkers, len(c.live)) {
			return nil
		}
		c.floor, c.stale, c.markers = s.revision+1, slices.Collect(maps.Keys(c.live)), 0
	}
	var msgs []*nats.Msg
	for bytes := 0; len(c.stale) > 0 && len(msgs) < keysPerRewrite && bytes < bytesPerRewrite; c.stale = c.stale[1:] {
		if data, ok := c.live[c.stale[0]]; ok {
			msgs, bytes = append(msgs, &nats.Msg{Subject: bus.Key(c.stale[0]), Data: data}), bytes+len(data)
		}
	}
	head := proto.CloneOf(s.head)
	if len(c.stale) > 0 {
		return s.publish(ctx, msgs, head)
	}
	head.Floor, c.floor = c.floor, 0
	if err := s.publish(ctx, msgs, head); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if stream, err := s.js.Stream(ctx, bus.FleetStream); err == nil {
		// It only frees space, and the next purge covers this one.
		_ = stream.Purge(ctx, jetstream.WithPurgeSequence(head.GetFloor()))
	}
	return nil
}
