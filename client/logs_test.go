package client

import (
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestOutputThatIsSentAgainFillsItsGap(t *testing.T) {
	const text = "abcdef"
	for want, offsets := range map[string][]uint64{
		text: {0, 4, 2, 4}, "ab[sublet: 2B of output was dropped here]\nef": {0, 0, 4},
	} {
		var got string
		r := new(Client).newLogReader("t", 1, nil, func(p *pb.LogPiece) error { got += string(p.GetData()); return nil })
		for _, offset := range offsets {
			if err := r.take(&pb.LogPiece{Run: "r", Offset: offset, Data: []byte(text[offset : offset+2])}); err != nil {
				t.Fatal(err)
			}
		}
		if err := r.release(func(*pb.LogPiece) bool { return true }); err != nil || got != want {
			t.Errorf("pieces at %v give %q and %v, want %q", offsets, got, err, want)
		}
	}
}
