package cli

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestSeveralWritersGiveWholeLines(t *testing.T) {
	// A piece is its writer, its run and its text. They come a second apart.
	for want, pieces := range map[string][]string{
		"b| two\na| one and a half\n":     {"a1one ", "b1two\n", "a1and a half\n"},
		"b| é\na| é\n":                    {"a1\xc3", "b1é\n", "a1\xa9\n"},
		"a| cut\na| again\nb| no end\n":   {"a1cut", "b1no end", "a2again\n"},
		"a| x,y\r\na| \na| z\r\n":         {"a1x,y\r", "a1\n\nz\r\n"},
		"a| 0%\nb| hi\na| 50%\na| 100%\n": {"a1\r0%", "b1hi\n", "a1\r20%", "a1\r30%", "a1\r40%", "a1\r50%", "a1\r100%\n"},
		"a| 2/2\n":                        {"a11/2\r2/2\r", "a1"},
		"a| \x1b[32mok\x1b[0m\n":          {"a1wait\b\b\r\x1b[2K\x1b[32mok\x1b[0m\x1b[A\n"},
	} {
		var out strings.Builder
		lines := Printer{Stderr: &out}.Labeller()
		for i, text := range pieces {
			piece := &pb.LogPiece{Run: text[:2], Data: []byte(text[2:]), At: timestamppb.New(time.Unix(int64(i), 0))}
			if err := lines.Print(text[:1], piece); err != nil {
				t.Fatal(err)
			}
		}
		if err := lines.Flush(); err != nil || out.String() != want {
			t.Errorf("%q gave %q, %v; want %q", pieces, out.String(), err, want)
		}
	}
}

func TestUnfinishedLinesAreHeldWithinBounds(t *testing.T) {
	var out strings.Builder
	lines := Printer{Stderr: &out}.Labeller()
	for i := range maxUnfinished + 2 {
		if err := lines.Print(fmt.Sprint(i), &pb.LogPiece{Data: []byte("x")}); err != nil {
			t.Fatal(err)
		}
	}
	if out.String() != "0| x\n1| x\n" {
		t.Errorf("it printed %.80q", out.String())
	}
}
