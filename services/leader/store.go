package leader

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	readTimeout   = 2 * time.Second
	commitTimeout = 10 * time.Second
	// A read that meets the servers' election is never answered, so it is sent again this often while it waits.
	askAgainEvery = 200 * time.Millisecond
)

var (
	errDeposed     = errors.New("another leader has committed")
	errNewerFormat = errors.New("the fleet document was written by a newer sublet")
)

// store is the fleet bucket, as seen by one candidate.
type store struct {
	js jetstream.JetStream
	// head and revision are the head as last read or committed.
	head     *pb.Head
	revision uint64
	// claimed is the epoch of our last term.
	claimed    uint64
	compaction compaction
	replica    replica
}

func lastMessage(
	ctx context.Context, nc *nats.Conn, stream, subject string, into proto.Message,
) (sequence uint64, err error) {
	ctx, cancel := whileConnected(ctx, nc, readTimeout)
	defer cancel()
	type answer struct {
		sequence uint64
		data     []byte
		err      error
	}
	for answers := make(chan answer, 1); ; {
		go func() {
			sequence, data, err := bus.Last(ctx, nc, stream, subject)
			select {
			case answers <- answer{sequence, data, err}:
			default:
			}
		}()
		select {
		case <-time.After(askAgainEvery):
		case first := <-answers:
			if first.sequence == 0 {
				return 0, first.err
			}
			return first.sequence, bus.Decode(first.data, into)
		}
	}
}

func currentHead(ctx context.Context, nc *nats.Conn) (*pb.Head, uint64, error) {
	head := &pb.Head{}
	revision, err := lastMessage(ctx, nc, bus.FleetStream, bus.Key(fleet.HeadKey), head)
	return head, revision, err
}

func (s *store) readHead(ctx context.Context) error {
	head, revision, err := currentHead(ctx, s.js.Conn())
	if err != nil {
		return fmt.Errorf("reading the head: %w", err)
	}
	if head.GetFormat() > fleet.Format {
		return fmt.Errorf("%w (format %d, and this one reads %d); upgrade sublet",
			errNewerFormat, head.GetFormat(), fleet.Format)
	}
	s.head, s.revision = head, revision
	return nil
}

// vacant reports that nobody need be waited for: there was no leader, it resigned, or it was us and we lost track of
// a commit.
func (s *store) vacant() bool { return s.head.GetLeader() == "" || s.head.GetEpoch() == s.claimed }

func (s *store) claim(ctx context.Context, name string) error {
	err := s.commitHead(ctx, func(head *pb.Head) {
		if head.GetIncarnation() == "" {
			head.Incarnation = strings.ToLower(rand.Text()[:16])
		}
		head.Format, head.Leader = fleet.Format, name
		head.Epoch++
	})
	if err == nil {
		s.claimed = s.head.GetEpoch()
	}
	return err
}

func (s *store) resign(ctx context.Context) error {
	return s.commitHead(ctx, func(head *pb.Head) { head.Leader = "" })
}

func (s *store) commitHead(ctx context.Context, change func(*pb.Head)) error {
	head := proto.CloneOf(s.head)
	head.Version++
	change(head)
	return s.commit(ctx, []fleet.Change{{Key: fleet.HeadKey, Record: head}})
}

// commit writes changes that end with the head, whole or not at all.
// After any error but errDeposed, they may or may not have landed.
func (s *store) commit(ctx context.Context, changes []fleet.Change) error {
	last := len(changes) - 1
	msgs := make([]*nats.Msg, last)
	for i, change := range changes[:last] {
		var err error
		if msgs[i] = nats.NewMsg(bus.Key(change.Key)); change.Record == nil {
			msgs[i].Header.Set(operationHeader, "DEL")
		} else if msgs[i].Data, err = bus.Encode(change.Record); err != nil {
			return fmt.Errorf("encoding %s: %w", change.Key, err)
		}
		s.compaction.note(change.Key, msgs[i].Data, change.Record == nil)
	}
	head, _ := changes[last].Record.(*pb.Head)
	head.Floor = s.head.GetFloor()
	return s.publish(ctx, msgs, head)
}

// publish adds the head, and with it the fence, to a batch.
func (s *store) publish(ctx context.Context, msgs []*nats.Msg, head *pb.Head) (err error) {
	fence := nats.NewMsg(bus.Key(fleet.HeadKey))
	fence.Header.Set(jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(s.revision, 10))
	if fence.Data, err = bus.Encode(head); err != nil {
		return err
	}
	// A commit is seen through even during shutdown, so that the leader knows the head and can resign.
	ctx, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	if nc := s.js.Conn(); nc.ConnectedClusterName() != "" {
		defer time.AfterFunc(readTimeout/2, func() { awaitElection(ctx, nc); giveUp() }).Stop()
	}
	revision, err := publishBatch(ctx, s.js, append(msgs, fence))
	if err == nil {
		s.head, s.revision = head, revision
	}
	return err
}

// awaitElection returns once the stream has gone without answering and answers again, or ctx ends. A commit that was
// sent to its last leader is then never answered, while one that only waited for a disk has been.
func awaitElection(ctx context.Context, nc *nats.Conn) {
	for lost := false; ; {
		_, _, err := currentHead(ctx, nc)
		if lost = lost || err != nil; !bus.Pause(ctx, askAgainEvery) || lost && err == nil {
			return
		}
	}
}

// whileConnected returns a context that also ends with the present connection.
// No reply outlives that, so waiting longer would only prolong an outage.
func whileConnected(parent context.Context, nc *nats.Conn, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(parent, limit)
	reconnects := nc.Stats().Reconnects
	go func() {
		defer cancel()
		for bus.Pause(ctx, standbyTick) && nc.IsConnected() && nc.Stats().Reconnects == reconnects {
			continue
		}
	}()
	return ctx, cancel
}

// publishBatch publishes atomically, and returns the sequence of the last message.
func publishBatch(ctx context.Context, js jetstream.JetStream, msgs []*nats.Msg) (uint64, error) {
	ctx, cancel := whileConnected(ctx, js.Conn(), commitTimeout)
	defer cancel()
	ack, err := jetstreamext.PublishMsgBatch(ctx, js, msgs, jetstreamext.BatchFlowControl{AckTimeout: commitTimeout})
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok &&
		apiErr.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence {
		return 0, errDeposed
	}
	if err != nil {
		return 0, err
	}
	return ack.Sequence, nil
}

// load reads the document through the revision of our own claim.
func (s *store) load(ctx context.Context) (doc *fleet.Document, err error) {
	if doc, s.compaction, err = s.replica.take(ctx, s.js, s.head, s.revision); err != nil {
		return nil, err
	}
	// Had a successor written meanwhile, the values that it replaced might be missing.
	_, revision, err := currentHead(ctx, s.js.Conn())
	if err != nil {
		return nil, err
	}
	if revision != s.revision {
		return nil, errDeposed
	}
	return doc, nil
}
