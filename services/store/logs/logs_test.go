package logs

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestLoudGuestLosesOnlyItsOwnOldOutput(t *testing.T) {
	b := bustest.Start(t)
	member, js := b.Connect("m1").Conn(), b.Connect(fleet.Metrics)
	go func() { _ = Trim(t.Context(), js, slog.Default(), 20_000) }()
	b.Must(member.Publish(bus.Log("m1", "k", "quiet", 1, "0"), []byte("hello")))
	for i := range 100 {
		b.Must(member.Publish(bus.Log("m1", "k", "loud", 1, "0"), fmt.Appendf(nil, "%1000d", i)))
	}
	read := func(name string) (text string) {
		page, err := Reader{js}.Read(t.Context(), &pb.LogsRequest{Keyspace: "k", Name: name, Serial: 1})
		b.Must(err)
		for _, piece := range page.GetPieces() {
			text += string(piece.GetData())
		}
		return text
	}
	for deadline := time.Now().Add(time.Minute); !strings.HasSuffix(read("loud"), " 99") ||
		len(read("loud")) > 20_000; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d bytes are kept", len(read("loud")))
		}
	}
	if len(read("loud")) < 8000 || read("quiet") != "hello" {
		t.Errorf("too much went: %d bytes and %q are left", len(read("loud")), read("quiet"))
	}
	if _, err := (Reader{js}).Read(t.Context(),
		&pb.LogsRequest{Keyspace: "*", Name: "loud"}); fleet.CodeOf(err) != fleet.Invalid {
		t.Errorf("a wildcard gave %v", err)
	}
}
