// Package remote carries chunks between a caller and a holder: a member, or the store. They go through a tunnel on the
// bus, and from there on directly if the transfer is large and the caller can reach the holder.
//
// A request is sent again only if its tunnel broke or its holder said "later", and never because it takes long.
package remote

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The operations. Get and Put carry framed chunks; everything else is JSON.
const (
	opHeader, keyspaceHeader = "Sublet-Op", "Sublet-Keyspace"
	// OpGet returns chunks of what the caller was granted.
	OpGet = "get"
	// OpScan has a member list a directory.
	OpScan = "scan"
	// OpMissing asks the store which chunks it lacks.
	OpMissing = "missing"
	// OpPut gives the store chunks.
	OpPut = "put"
	// OpSeal has the store confirm that it holds all of a manifest.
	OpSeal = "seal"
)

// hashesPerQuestion keeps a question about missing chunks within one message.
const hashesPerQuestion = 10_000

// Client speaks to one holder about one grant. It is a content.Source.
type Client struct {
	Conn           *nats.Conn
	Caller, Holder string
	// Grant is a directory's name for a member, and a manifest's id for the store.
	Grant string
	// Keyspace is the part of the store that is meant.
	Keyspace string
	// Patience is how long nothing may move, or the holder say "later". Zero waits for as long as the context lasts.
	Patience time.Duration
	// ForResults, unless it is 0, is the room that an upload must leave in the keyspace's share of the store.
	ForResults uint64
}

func (c Client) outOfPatience(since time.Time) bool {
	return c.Patience > 0 && time.Since(since) >= c.Patience
}

// ask waits out a holder that is away, and one that says "later", as one does that has yet to be told of the caller.
func (c Client) ask(ctx context.Context, op string, body []byte) ([]byte, error) {
	request := &nats.Msg{Data: body, Header: nats.Header{opHeader: {op}, keyspaceHeader: {c.Keyspace}}}
	if own := ownAddress(c.Conn); own.IsValid() {
		request.Header.Set(fromHeader, own.String())
	}
	tracing.Inject(ctx, request.Header)
	moved, putOff := time.Now(), time.Time{}
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		reply, err := c.exchange(ctx, request, &moved)
		switch code := fleet.CodeOf(err); {
		case err == nil:
			if err = bus.ProblemIn(reply); err == nil {
				return reply.Data, nil
			}
			putOff = cmp.Or(putOff, time.Now())
			if fleet.CodeOf(err) != fleet.TryLater && !bus.Transient(err) || c.outOfPatience(putOff) {
				return nil, err
			}
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case c.Conn.IsClosed():
			return nil, nats.ErrConnectionClosed
		case code == fleet.Invalid:
			return nil, fleet.Refuse(fleet.Invalid, "%s runs another release; upgrade sublet there and here", c.Holder)
		case !bus.Transient(err):
			// To the caller, a tunnel that breaks is a holder that does not answer.
			err = fmt.Errorf("%w: %s", nats.ErrTimeout, err.Error())
		}
		if !bus.Pause(ctx, pause) || c.outOfPatience(moved) {
			return nil, err
		}
	}
}

func (c Client) askWith(ctx context.Context, op string, req *pb.BlobRequest) ([]byte, error) {
	req.Grant = c.Grant
	body, err := bus.Encode(req)
	if err != nil {
		return nil, err
	}
	return c.ask(ctx, op, body)
}

func (c Client) askJSON(ctx context.Context, op string, req *pb.BlobRequest) (*pb.BlobReply, error) {
	data, err := c.askWith(ctx, op, req)
	if err != nil {
		return nil, err
	}
	reply := &pb.BlobReply{}
	return reply, bus.Decode(data, reply)
}

// Get fetches one batch of chunks.
func (c Client) Get(ctx context.Context, hashes []content.Hash) ([][]byte, error) {
	req := &pb.BlobRequest{}
	for _, hash := range hashes {
		req.Hashes = append(req.Hashes, hash[:])
	}
	data, err := c.askWith(ctx, OpGet, req)
	if err != nil {
		return nil, err
	}
	return Unframe(data)
}

// Scan has a member list the granted directory, and fetches the manifest. A final scan is of a stopped guest.
func (c Client) Scan(ctx context.Context, final bool) (*pb.Manifest, error) {
	req := &pb.BlobRequest{Scan: rand.Text(), Final: final}
	for {
		reply, err := c.askJSON(ctx, OpScan, req)
		if err != nil {
			return nil, err
		}
		if id := reply.GetManifest(); id != "" {
			manifest, _, err := content.Fetch(ctx, c, id)
			return manifest, err
		}
	}
}

// Missing returns the chunks that the store lacks. It keeps the others from being collected for a while.
func (c Client) Missing(ctx context.Context, chunks []*pb.Chunk) ([]*pb.Chunk, error) {
	var missing []*pb.Chunk
	for ; len(chunks) > 0; chunks = chunks[min(len(chunks), hashesPerQuestion):] {
		req := &pb.BlobRequest{}
		for _, chunk := range chunks[:min(len(chunks), hashesPerQuestion)] {
			req.Hashes = append(req.Hashes, chunk.GetHash())
		}
		reply, err := c.askJSON(ctx, OpMissing, req)
		if err != nil {
			return nil, err
		}
		for _, i := range reply.GetMissing() {
			if int(i) >= len(req.GetHashes()) {
				return nil, fmt.Errorf("the store lacks chunk %d of %d", i, len(req.GetHashes()))
			}
			missing = append(missing, chunks[i])
		}
	}
	return missing, nil
}

// Upload gives the store those of these chunks that it lacks and read still has, and returns their size.
// It calls read concurrently.
func (c Client) Upload(ctx context.Context, chunks []*pb.Chunk, read content.Reader) (uint64, error) {
	missing, err := c.Missing(ctx, chunks)
	if err == nil && c.ForResults > 0 {
		err = c.checkRoom(ctx, content.Size(missing)+c.ForResults)
	}
	if err != nil {
		return 0, err
	}
	var sent atomic.Uint64
	err = content.Pipeline(ctx, missing, func(batch []*pb.Chunk) func(context.Context) error {
		return func(ctx context.Context) error {
			body := make([]byte, 0, int(content.Size(batch))+len(batch)*binary.MaxVarintLen32)
			for _, chunk := range batch {
				if data := read(content.HashOf(chunk.GetHash())); data != nil {
					body = AppendFrame(body, data)
					sent.Add(uint64(len(data)))
				}
			}
			_, err := c.ask(ctx, OpPut, body)
			return err
		}
	})
	return sent.Load(), err
}

func (c Client) checkRoom(ctx context.Context, need uint64) error {
	room, err := c.Room(ctx)
	if err == nil && need > room {
		return fmt.Errorf("its keyspace's share of the store has %s left, which is kept for results; "+
			"fetch or delete work that has ended", units.Size(room))
	}
	return err
}

// Store uploads a manifest with all that it lists, and returns its id and the bytes sent.
// It fails with a NotFound problem if read no longer had some chunk.
func (c Client) Store(ctx context.Context, m *pb.Manifest, read content.Reader) (id string, sent uint64, err error) {
	encoded, err := content.Encode(m)
	if err != nil {
		return "", 0, err
	}
	sent, err = c.Upload(ctx, append(content.Chunks(m), encoded.Chunks...), content.FirstOf(encoded.Read, read))
	if err != nil {
		return "", 0, err
	}
	return encoded.ID, sent, c.Seal(ctx, encoded.ID)
}

// Seal fails with a NotFound problem unless the store has all of a manifest, which it then keeps for a while.
func (c Client) Seal(ctx context.Context, id string) error {
	c.Grant = id
	_, err := c.askJSON(ctx, OpSeal, &pb.BlobRequest{})
	return err
}

// Room returns how much more the keyspace may store.
func (c Client) Room(ctx context.Context) (uint64, error) {
	reply, err := c.askJSON(ctx, OpMissing, &pb.BlobRequest{})
	return reply.GetRoomBytes(), err
}
