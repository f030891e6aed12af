package control

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxText = 1000

// emit numbers an event and adds it to the commit being built.
func (s *State) emit(e *pb.Event, format string, args ...any) {
	s.doc.Head.Events++
	e.Number, e.Version, e.At = s.doc.Head.GetEvents(), s.version(), s.timestamp()
	e.Text = clip(fmt.Sprintf(format, args...))
	s.events = append(s.events, e)
	s.eventBytes += proto.Size(e)
}

// emitFor emits an event about a placement. Its text follows the placement's name.
func (s *State) emitFor(p *pb.Placement, kind, format string, args ...any) {
	e := &pb.Event{Kind: "placement." + kind, Keyspace: p.GetKeyspace(), Name: p.GetProgram(), Member: p.GetMember(), Index: p.GetIndex()}
	s.emit(e, "%s %s", s.doc.Label(p), fmt.Sprintf(format, args...))
}

func (s *State) timestamp() *timestamppb.Timestamp { return timestamppb.New(s.now.Wall) }

// clip bounds text that members or users had a hand in.
func clip(text string) string { return clipTo(text, maxText) }

func clipTo(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "…"
}
