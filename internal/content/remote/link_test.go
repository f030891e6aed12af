package remote

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/linktest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// far is a client at the end of a slow link, and a holder that keeps what it is given.
type far struct {
	bustest.Bus
	Client
	link   *linktest.Link
	chunks sync.Map
}

type through struct {
	bus.Locator
	link *linktest.Link
}

func (l through) Addresses() ([]string, error) { return []string{l.link.Address}, nil }

func newFar(t *testing.T, bitsPerSecond float64) *far {
	f := &far{Bus: bustest.Start(t)}
	holder, served := f.Connect("m2").Conn(), make(chan error)
	go func() { served <- Serve(t.Context(), holder, "m2", f.handle) }()
	t.Cleanup(func() { f.Must(<-served) })
	id, err := auth.Issue(f.Home, "m1")
	f.Must(err)
	addresses, err := id.Addresses()
	f.Must(err)
	f.link = linktest.Start(t, addresses[0], bitsPerSecond, 100*time.Millisecond)
	id.Locator = through{id.Locator, f.link}
	nc, err := bus.Connect(id)
	f.Must(err)
	t.Cleanup(nc.Close)
	// No transfer here is over within this patience.
	f.Client = Client{Conn: nc, Caller: "m1", Holder: "m2", Keyspace: fleet.Admin, Patience: 5500 * time.Millisecond}
	return f
}

func (f *far) read(hash content.Hash) []byte {
	value, _ := f.chunks.Load(hash)
	data, _ := value.([]byte)
	return data
}

func (f *far) handle(ctx context.Context, req Request) ([]byte, error) {
	if req.Op == OpGet {
		return req.Answer(ctx, content.Reader(f.read))
	}
	for _, data := range req.Chunks {
		f.chunks.Store(content.Sum(data), data)
	}
	reply := &pb.BlobReply{}
	for i, hash := range req.GetHashes() {
		if f.read(content.HashOf(hash)) == nil {
			reply.Missing = append(reply.Missing, uint32(i))
		}
	}
	return bus.Encode(reply)
}

func randomFile(t *testing.T, size int) (*pb.Manifest, content.Reader) {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	manifest, read, err := content.Wrap(data)
	if err != nil {
		t.Fatal(err)
	}
	return manifest, read
}

func (f *far) wantHeld(t *testing.T, manifest *pb.Manifest) {
	for _, chunk := range content.Chunks(manifest) {
		if f.read(content.HashOf(chunk.GetHash())) == nil {
			t.Error("a chunk has not arrived")
		}
	}
}

func (f *far) transfer(t *testing.T, atOnce, total int, up bool) {
	var group errgroup.Group
	before := f.link.Bytes()
	for range atOnce {
		manifest, read := randomFile(t, total/atOnce)
		if up {
			defer f.wantHeld(t, manifest)
			group.Go(func() error { _, err := f.Upload(t.Context(), content.Chunks(manifest), read); return err })
			continue
		}
		for _, chunk := range content.Chunks(manifest) {
			f.chunks.Store(content.HashOf(chunk.GetHash()), read(content.HashOf(chunk.GetHash())))
		}
		tree := content.NewTree(t.TempDir())
		group.Go(func() error {
			_, err := tree.Materialize(t.Context(), manifest, f.Client, content.Options{})
			return err
		})
	}
	if err := group.Wait(); err != nil {
		t.Error(err)
	}
	if sent := f.link.Bytes() - before; sent > total*11/10 {
		t.Errorf("%d bytes took %d on the link", total, sent)
	}
}

func TestASlowLinkCarriesEachByteOnceAndKeepsItsQueueShort(t *testing.T) {
	t.Parallel()
	// The cases mostly wait, so they run side by side however few cores there are.
	var cases sync.WaitGroup
	defer cases.Wait()
	for _, atOnce := range []int{1, 48} {
		for way, up := range map[string]bool{"up": true, "down": false} {
			cases.Go(func() {
				t.Run(fmt.Sprint(atOnce, " ", way), func(t *testing.T) {
					f := newFar(t, 2e6)
					f.transfer(t, atOnce, 1600<<10, up)
					// A beat would have waited for as long.
					if queue := f.link.LongestQueue(); queue > 2*fleet.BeatEvery {
						t.Errorf("the link had %s of data queued", queue)
					}
				})
			})
		}
	}
}

func TestATransferCarriesOnAfterItsLinkIsCut(t *testing.T) {
	t.Parallel()
	const size = 8 << 20
	f := newFar(t, 50e6)
	f.Patience = 0
	manifest, read := randomFile(t, size)
	var cut atomic.Bool
	go func() {
		f.link.Await(t.Context(), size*3/4)
		cut.Store(true)
		f.link.Cut()
	}()
	_, err := f.Upload(t.Context(), content.Chunks(manifest), read)
	f.Must(err)
	if f.wantHeld(t, manifest); !cut.Load() || f.link.Bytes() > size*7/4 {
		t.Errorf("%d bytes took %d on the link; it was cut: %t", size, f.link.Bytes(), cut.Load())
	}
}

func TestPatienceEndsWhenNothingMoves(t *testing.T) {
	t.Parallel()
	b := bustest.Start(t)
	holder, served := b.Connect("m2").Conn(), make(chan error)
	go func() {
		served <- Serve(t.Context(), holder, "m2", func(ctx context.Context, req Request) ([]byte, error) {
			if req.GetGrant() == "stuck" {
				<-ctx.Done()
			}
			return nil, fleet.Refuse(fleet.TryLater, "later")
		})
	}()
	t.Cleanup(func() { b.Must(<-served) })
	c := Client{Conn: b.Connect("m1").Conn(), Caller: "m1", Holder: "m2", Patience: 300 * time.Millisecond}
	ask := func(holder, grant string) error {
		c.Holder, c.Grant = holder, grant
		_, err := c.Get(t.Context(), nil)
		return err
	}
	// On a busy machine, the holder may at first be too late to say anything.
	for err := ask("m2", ""); fleet.CodeOf(err) != fleet.TryLater; err = ask("m2", "") {
		if !bus.Transient(err) {
			t.Fatalf("a holder that says later gave %v", err)
		}
	}
	for name, err := range map[string]error{"stuck": ask("m2", "stuck"), "absent": ask("m3", "")} {
		if !bus.Transient(err) {
			t.Errorf("a holder that is %s gave %v", name, err)
		}
	}
}
