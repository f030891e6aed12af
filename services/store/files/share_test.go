package files

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *rig) setCap(bytes int64) {
	stream, err := r.store.js.Stream(r.Context(), objectsStream)
	r.Must(err)
	cfg := stream.CachedInfo().Config
	cfg.MaxBytes = bytes
	_, err = r.store.js.UpdateStream(r.Context(), cfg)
	r.Must(err)
}

func TestTwoFullKeyspacesLeaveRoomForAThird(t *testing.T) {
	r := newRig(t)
	r.inUse <- ""
	r.setCap(1 << 20)
	r.Must(r.store.lookUpCap(t.Context()))
	put := func(keyspace string, n byte) error {
		chunks := [][]byte{bytes.Repeat([]byte{n}, 16<<10)}
		_, err := r.store.perform(t.Context(), remote.Request{Caller: fleet.Admin, Op: remote.OpPut,
			Keyspace: keyspace, Chunks: chunks})
		return err
	}
	for _, keyspace := range []string{"first", "second"} {
		var atOnce sync.WaitGroup
		for n := range byte(100) {
			atOnce.Go(func() { _ = put(keyspace, n) }) // Some are to be refused.
		}
		atOnce.Wait()
		for n := byte(100); put(keyspace, n) == nil; n++ {
			continue
		}
	}
	r.Must(put("third", 0))
	if over := r.store.over(); !slices.Equal(over, []string{"first", "second"}) {
		t.Errorf("%q are over their share", over)
	}
}

func TestTheLeaderHearsWhoIsFullAndCrowded(t *testing.T) {
	r := newRig(t)
	reports := make(chan *pb.StoreReport, 100)
	stop, err := bus.Serve(t.Context(), r.Connect(fleet.Leader).Conn(), "reports", "", []bus.Endpoint{
		bus.Handle(bus.StoreReport, "", func(_ context.Context, _ string, req *pb.StoreReport) (*pb.WriteReply, error) {
			reports <- req
			return &pb.WriteReply{}, nil
		}),
	})
	r.Must(err)
	defer stop()
	await := func(full, crowded []string) {
		for deadline := time.After(time.Minute); ; {
			select {
			case report := <-reports:
				if slices.Equal(report.GetFull(), full) && slices.Equal(report.GetCrowded(), crowded) {
					return
				}
			case <-deadline:
				t.Fatalf("no report had %q full and %q crowded", full, crowded)
			}
		}
	}
	id, _ := r.upload(0, 800)
	r.inUse <- id
	r.Must(keyspacePart{r.store, "other"}.writePack(t.Context(), [][]byte{[]byte("little")}))
	r.setCap(1 << 20)
	await([]string{"k"}, []string{"k"})
	r.setCap(2 << 20)
	await(nil, nil)
}
