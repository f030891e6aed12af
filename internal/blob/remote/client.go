// Package remote carries chunks over the bus, between a caller and a holder: a member, or the store.
package remote

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/tracing"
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

const (
	tryTimeout = 5 * time.Second
	// hashesPerQuestion keeps a question about missing chunks within one message.
	hashesPerQuestion = 10_000
	putsInFlight      = 4
)

// Client speaks to one holder about one grant. It is a blob.Source.
type Client struct {
	Conn           *nats.Conn
	Caller, Holder string
	// Grant is a directory's name for a member, and a manifest's id for the store.
	Grant string
	// Keyspace is the part of the store that is meant.
	Keyspace string
	// Patience is how long one request may go unanswered; zero waits for as long as the context lasts.
	Patience time.Duration
}

// ask also waits out a holder that says "later", as one does whose assignment has yet to name the caller.
func (c Client) ask(ctx context.Context, op string, body []byte) ([]byte, error) {
	if c.Patience > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.Patience)
		defer cancel()
	}
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		var reply *nats.Msg
		err := bus.Retry(ctx, tryTimeout, func(ctx context.Context) (err error) {
			reply, err = c.exchange(ctx, op, body)
			return err
		})
		if err == nil {
			return reply.Data, nil
		}
		if fleet.CodeOf(err) != fleet.TryLater || !bus.Pause(ctx, pause) {
			return nil, err
		}
	}
}

// exchange does not use the connection's shared inbox, since a holder may write only to its own part of it.
func (c Client) exchange(ctx context.Context, op string, body []byte) (*nats.Msg, error) {
	msg := nats.NewMsg(bus.Blob(c.Caller, c.Holder))
	msg.Reply, msg.Data = bus.BlobInbox(c.Caller, c.Holder)+"."+rand.Text(), body
	msg.Header.Set(opHeader, op)
	msg.Header.Set(keyspaceHeader, c.Keyspace)
	tracing.Inject(ctx, msg.Header)
	sub, err := c.Conn.SubscribeSync(msg.Reply)
	if err != nil {
		return nil, err
	}
	defer func() { _ = sub.Unsubscribe() }() // It fails only on a closed connection.
	if err := c.Conn.PublishMsg(msg); err != nil {
		return nil, err
	}
	reply, err := sub.NextMsgWithContext(ctx)
	if err != nil {
		return nil, err
	}
	return reply, bus.ProblemIn(reply)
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
func (c Client) Get(ctx context.Context, hashes []blob.Hash) ([][]byte, error) {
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
			manifest, _, err := blob.Fetch(ctx, c, id)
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
func (c Client) Upload(ctx context.Context, chunks []*pb.Chunk, read blob.Reader) (uint64, error) {
	missing, err := c.Missing(ctx, chunks)
	if err != nil {
		return 0, err
	}
	group, putting := errgroup.WithContext(ctx)
	group.SetLimit(putsInFlight)
	var sent uint64
	for _, batch := range blob.Batches(missing) {
		var body []byte
		for _, chunk := range batch {
			if data := read(blob.HashOf(chunk.GetHash())); data != nil {
				body, sent = AppendFrame(body, data), sent+uint64(len(data))
			}
		}
		if putting.Err() != nil {
			break
		}
		group.Go(func() error {
			_, err := c.ask(putting, OpPut, body)
			return err
		})
	}
	return sent, cmp.Or(group.Wait(), ctx.Err())
}

// Store uploads a manifest with all that it lists, and returns its id and the bytes sent.
// It fails with a NotFound problem if read no longer had some chunk.
func (c Client) Store(ctx context.Context, m *pb.Manifest, read blob.Reader) (id string, sent uint64, err error) {
	encoded, err := blob.Encode(m)
	if err != nil {
		return "", 0, err
	}
	sent, err = c.Upload(ctx, append(blob.Chunks(m), encoded.Chunks...), blob.FirstOf(encoded.Read, read))
	if err != nil {
		return "", 0, err
	}
	c.Grant = encoded.ID
	_, err = c.askJSON(ctx, OpSeal, &pb.BlobRequest{})
	return encoded.ID, sent, err
}
