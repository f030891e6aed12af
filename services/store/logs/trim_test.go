package logs

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestALoudKeyspaceLosesOnlyItsOwnOldOutput(t *testing.T) {
	b := bustest.Start(t)
	member, js := b.Connect("m1").Conn(), b.Connect(fleet.Metrics)
	stream, err := js.Stream(t.Context(), bus.LogsStream)
	b.Must(err)
	cfg := stream.CachedInfo().Config
	cfg.MaxBytes = 200_000
	_, err = js.UpdateStream(t.Context(), cfg)
	b.Must(err)
	read := func(keyspace string) (text string) {
		page, err := Reader{js}.Read(t.Context(), &pb.LogsRequest{Keyspace: keyspace, Name: "job", Serial: 1})
		b.Must(err)
		for _, piece := range page.GetPieces() {
			text += string(piece.GetData())
		}
		return text
	}
	shout := func(i int) {
		b.Must(member.Publish(bus.Log("m1", "loud", "job", 1, strconv.Itoa(i%20)), fmt.Appendf(nil, "%4000d", i)))
	}
	b.Must(member.Publish(bus.Log("m1", "quiet", "job", 1, "0"), []byte("hello")))
	b.Must(member.Publish(bus.Log("m1", "*", "job", 1, "0"), make([]byte, 150_000)))
	// The stream fills while no collector runs.
	for i := range 100 {
		shout(i)
	}
	b.Must(member.Flush())
	go func() { _ = Trim(t.Context(), js, slog.Default(), 20_000) }()
	// As an agent does, it sends again what was not stored.
	for i, deadline := 100, time.Now().Add(time.Minute); i < 300; {
		if shout(i); strings.HasSuffix(read("loud"), fmt.Sprint(" ", i)) {
			i++
		} else if time.Now().After(deadline) {
			t.Fatalf("piece %d is not taken", i)
		}
	}
	if loud := read("loud"); len(loud) < 100_000 || read("quiet") != "hello" {
		t.Errorf("too much went: %d bytes and %q are left", len(loud), read("quiet"))
	}
}
