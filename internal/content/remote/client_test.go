package remote

import (
	"context"
	"errors"
	"testing"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestUploadThatIsCalledOffIsNoSuccess(t *testing.T) {
	b := bustest.Start(t)
	holder, served := b.Connect("m2").Conn(), make(chan error)
	go func() {
		served <- Serve(t.Context(), holder, "m2", func(context.Context, Request) ([]byte, error) {
			return bus.Encode(&pb.BlobReply{Missing: []uint32{0}})
		})
	}()
	t.Cleanup(func() { b.Must(<-served) })
	manifest, read, err := content.Wrap([]byte("content"))
	b.Must(err)
	ctx, callOff := context.WithCancel(t.Context())
	defer callOff()
	c := Client{Conn: b.Connect("m1").Conn(), Caller: "m1", Holder: "m2", Keyspace: fleet.Admin}
	_, err = c.Upload(ctx, content.Chunks(manifest), func(hash content.Hash) []byte { callOff(); return read(hash) })
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
