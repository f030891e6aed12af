package bus

import (
	"encoding/json"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestOnlyALargeMessageIsBinary(t *testing.T) {
	for guests, wantJSON := range map[int]bool{1: true, 20: false} {
		use := &pb.GuestUse{Directory: "train", Cores: 0.5}
		sent, got := &pb.Sample{Cores: 4, Guests: slices.Repeat([]*pb.GuestUse{use}, guests)}, &pb.Sample{}
		msg, err := Compact(Sample("m1"), sent)
		if err == nil {
			err = DecodeCompact(msg.Header, msg.Data, got)
		}
		if err != nil || !proto.Equal(sent, got) || json.Valid(msg.Data) != wantJSON {
			t.Errorf("%d guests: %q is read as %v: %v", guests, msg.Data, got, err)
		}
	}
}
