package files

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/grants"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// rig is a store on a real bus, and a leader that knows one manifest: it is in use, and m1 may read it.
type rig struct {
	bustest.Bus
	*testing.T
	store *Store
	inUse chan string
}

func newRig(t *testing.T) *rig {
	r := &rig{Bus: bustest.Start(t), T: t, inUse: make(chan string, 1)}
	current := func() string { id := <-r.inUse; r.inUse <- id; return id }
	stop, err := bus.Serve(t.Context(), r.Connect(fleet.Leader).Conn(), "leader", "", []bus.Endpoint{
		bus.Handle(bus.Grant, "", func(_ context.Context, _ string, req *pb.GrantRequest) (*pb.GrantReply, error) {
			return &pb.GrantReply{
				Granted: req.GetCaller() == "m1" && (req.GetAccess() == pb.Access_ACCESS_UPLOAD || req.GetManifest() == current()),
			}, nil
		}),
		bus.Handle(bus.Roots, "", func(context.Context, string, *pb.ListRequest) (*pb.RootPage, error) {
			return &pb.RootPage{Manifests: []string{"k." + current()}}, nil
		}),
	})
	r.Must(err)
	t.Cleanup(stop)
	r.store = r.open()
	go func() { _ = r.store.Run(t.Context()) }()
	return r
}

func (r *rig) open() *Store {
	js := r.Connect(fleet.Metrics)
	s, err := Open(r.Context(), js, grants.New(js.Conn()), slog.Default())
	r.Must(err)
	return s
}

func (r *rig) client(caller, grant string) remote.Client {
	return remote.Client{Conn: r.Connect(caller).Conn(), Caller: caller, Holder: fleet.Store, Keyspace: "k", Grant: grant}
}

// upload stores a directory of files named and filled with these numbers.
func (r *rig) upload(from, to int) (id string, sent uint64) {
	dir := r.TempDir()
	for i := from; i < to; i++ {
		r.Must(os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), fmt.Appendf(nil, "%1000d", i), 0o600))
	}
	tree := content.NewTree(dir)
	scanned, err := tree.Scan(r.Context(), content.ScanOptions{})
	r.Must(err)
	id, sent, err = r.client(fleet.Admin, "").Store(r.Context(), scanned.Manifest, tree.Read)
	r.Must(err)
	return id, sent
}

func (r *rig) restore(source content.Source, id string) error {
	manifest, _, err := content.Fetch(r.Context(), source, id)
	if err == nil {
		_, err = content.NewTree(r.TempDir()).Materialize(r.Context(), manifest, source, content.Options{})
	}
	return err
}

func (r *rig) storedBytes() uint64 {
	status, err := r.store.objects.Status(r.Context())
	r.Must(err)
	return status.Size()
}

func TestChunksAreServedOnlyWithinAGrant(t *testing.T) {
	r := newRig(t)
	granted, _ := r.upload(0, 3)
	other, _ := r.upload(3, 6)
	r.inUse <- granted
	r.Must(r.restore(r.client("m1", granted), granted))
	for name, err := range map[string]error{
		"another member":    r.restore(r.client("m2", granted), granted),
		"another manifest":  r.restore(r.client("m1", other), other),
		"outside its grant": r.restore(r.client("m1", granted), other),
	} {
		if fleet.CodeOf(err) != fleet.Forbidden {
			t.Errorf("%s got %v", name, err)
		}
	}
}

func TestIncompleteUploadIsNotSealed(t *testing.T) {
	r := newRig(t)
	manifest, hash := content.Empty(0), content.Sum([]byte("x"))
	manifest.Entries = append(manifest.Entries, &pb.Entry{
		Path: []byte("f"), Kind: pb.EntryKind_ENTRY_KIND_FILE, Size: 1, Chunks: []*pb.Chunk{{Hash: hash[:], Size: 1}},
	})
	if _, _, err := r.client("m1", "").Store(t.Context(), manifest,
		content.FirstOf()); fleet.CodeOf(err) != fleet.NotFound {
		t.Errorf("got %v", err)
	}
}

func TestCollectionKeepsWhatIsInUseOrJustWanted(t *testing.T) {
	r := newRig(t)
	old, _ := r.upload(0, 1500)
	kept, sent := r.upload(800, 1000)
	if sent > 50_000 {
		t.Errorf("%d bytes were sent again", sent)
	}
	r.inUse <- kept
	r.Must(r.store.collect(t.Context(), time.Now().Add(-keepWanted)))
	r.Must(r.restore(keyspacePart{r.store, "k"}, old))

	before := r.storedBytes()
	r.Must(r.store.collect(t.Context(), time.Now()))
	if after := r.storedBytes(); after > before/4 {
		t.Errorf("the store went from %d to %d bytes", before, after)
	}
	restarted := keyspacePart{r.open(), "k"}
	r.Must(r.restore(restarted, kept))
	if err := r.restore(restarted, old); !errors.Is(err, content.ErrGone) {
		t.Errorf("what was collected gave %v", err)
	}
}

// unanswered loses the request with which a deletion begins.
type unanswered struct {
	jetstream.ObjectStore
	asked chan struct{}
}

func (u unanswered) GetInfo(
	ctx context.Context, _ string, _ ...jetstream.GetObjectInfoOpt,
) (*jetstream.ObjectInfo, error) {
	close(u.asked)
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestADeletionThatTheBusLosesHoldsUpNoRead(t *testing.T) {
	r := newRig(t)
	r.upload(0, 3)
	kept, _ := r.upload(3, 6)
	r.inUse <- kept
	s, asked, ended := r.open(), make(chan struct{}), make(chan error)
	s.objects = unanswered{s.objects, asked}
	ctx, cancel := context.WithCancel(t.Context())
	go func() { ended <- s.collect(ctx, time.Now().Add(time.Hour)) }()
	<-asked
	r.Must(r.restore(keyspacePart{s, "k"}, kept))
	cancel()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("the read waited until the collection ended with %v", err)
	}
}

// behind answers as a server does that has yet to hear of any pack.
type behind struct{ jetstream.ObjectStore }

func (behind) GetBytes(context.Context, string, ...jetstream.GetObjectOpt) ([]byte, error) {
	return nil, jetstream.ErrObjectNotFound
}

func TestAPackIsForgottenOnlyIfItIsReallyGone(t *testing.T) {
	r := newRig(t)
	id, _ := r.upload(0, 3)
	s := r.open()
	current := s.objects
	s.objects = behind{current}
	if err := r.restore(keyspacePart{s, "k"}, id); fleet.CodeOf(err) != fleet.TryLater {
		t.Errorf("a server that is behind gave %v", err)
	}
	s.objects = current
	r.Must(r.restore(keyspacePart{s, "k"}, id))

	s.recent.packs.Purge()
	for pack := range s.packs {
		r.Must(s.deletePack(t.Context(), pack))
	}
	if err := r.restore(keyspacePart{s, "k"}, id); !errors.Is(err, content.ErrGone) {
		t.Errorf("what is gone gave %v", err)
	}
}

func TestAnUnreadableManifestHoldsUpOnlyItsOwnKeyspace(t *testing.T) {
	r := newRig(t)
	unused, _ := r.upload(0, 3)
	junk, beside, elsewhere := []byte("no manifest"), []byte("perhaps one of its files"), []byte("another's")
	own, other := keyspacePart{r.store, "k"}, keyspacePart{r.store, "other"}
	r.Must(errors.Join(own.writePack(t.Context(), [][]byte{junk}), own.writePack(t.Context(), [][]byte{beside}),
		other.writePack(t.Context(), [][]byte{elsewhere})))
	r.inUse <- content.Sum(junk).String()

	r.Must(r.store.collect(t.Context(), time.Now()))
	if other.want(content.Sum(elsewhere)) || !own.want(content.Sum(beside)) {
		t.Error("only the other keyspace should have been collected")
	}
	r.Must(r.restore(own, unused))
}

func TestALostPackDoesNotHoldUpCollection(t *testing.T) {
	r := newRig(t)
	own := keyspacePart{r.store, "k"}
	r.Must(own.writePack(t.Context(), [][]byte{[]byte("wanted"), []byte("dead"), []byte("dead too")}))
	r.Must(r.store.deletePack(t.Context(), own.places[chunkID{"k", content.Sum([]byte("wanted"))}].pack))
	r.store.recent.packs.Purge()
	cutOff := time.Now()
	own.want(content.Sum([]byte("wanted")))
	r.inUse <- content.Sum(nil).String()

	r.Must(r.store.collect(t.Context(), cutOff))
	if own.want(content.Sum([]byte("wanted"))) {
		t.Error("an upload would be told that a lost chunk is stored")
	}
}

func TestOneKeyspaceLeavesRoomForOthers(t *testing.T) {
	r := newRig(t)
	r.setCap(1 << 20)
	r.Must(r.store.lookUpCap(t.Context()))
	small, _ := r.upload(0, 1)
	r.inUse <- small
	r.upload(1, 750)
	put := func(store *Store, keyspace string) error {
		_, err := store.perform(t.Context(),
			remote.Request{Caller: fleet.Admin, Op: remote.OpPut, Keyspace: keyspace, Chunks: [][]byte{[]byte("more")}})
		return err
	}
	for _, store := range []*Store{r.store, r.open()} {
		if err := put(store, "k"); fleet.CodeOf(err) != fleet.Conflict {
			t.Errorf("past its share, got %v", err)
		}
		r.Must(put(store, "other"))
	}
	r.setCap(2 << 20)
	r.Must(put(r.store, "k"))
	r.Must(r.store.collect(t.Context(), time.Now()))
	if held := r.store.held; len(held) != 1 || held["k"] > 10_000 {
		t.Errorf("after a collection it counts %v", held)
	}
}
