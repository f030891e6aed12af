// Package logs reads guests' output from the LOGS stream, and keeps a loud guest or keyspace from pushing out the rest.
package logs

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// MaxBytesPerReplica bounds what is kept of one replica's output from one member.
	MaxBytesPerReplica = 64 << 20
	// A page grows by a third as JSON, and must fit one message.
	piecesPerPage = 1000
	bytesPerPage  = 400 << 10
	readTimeout   = 5 * time.Second
)

// Reader answers requests for output.
type Reader struct{ JS jetstream.JetStream }

// Read returns one page, in the order in which it reached the bus.
func (r Reader) Read(ctx context.Context, req *pb.LogsRequest) (*pb.LogPage, error) {
	if err := errors.Join(fleet.CheckName(req.GetKeyspace()), fleet.CheckName(req.GetName())); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	index := bus.Any
	if req.Index != nil {
		index = strconv.FormatUint(uint64(req.GetIndex()), 10)
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	msgs, err := bus.Read(ctx, r.JS, bus.Page{
		Stream: bus.LogsStream, Subject: bus.Log(bus.Any, req.GetKeyspace(), req.GetName(), req.GetSerial(), index),
		After: req.GetAfter(), Messages: piecesPerPage, MaxBytes: bytesPerPage,
	})
	if bus.Transient(err) {
		return nil, bus.ErrNoAnswer
	}
	page := &pb.LogPage{Next: req.GetAfter()}
	for _, msg := range msgs {
		page.Next = msg.Sequence
		offset, _ := strconv.ParseUint(msg.Header.Get(bus.LogOffsetHeader), 10, 64)
		page.Pieces = append(page.Pieces, &pb.LogPiece{
			Member: bus.Sender(msg.Subject), Index: number(msg.Subject[strings.LastIndexByte(msg.Subject, '.')+1:]),
			Attempt: number(msg.Header.Get(bus.LogAttemptHeader)), Data: msg.Data, At: timestamppb.New(msg.Time),
			Step: number(msg.Header.Get(bus.LogStepHeader)), Run: msg.Header.Get(bus.LogRunHeader), Offset: offset,
			Stream: pb.LogStream(pb.LogStream_value["LOG_STREAM_"+strings.ToUpper(msg.Header.Get(bus.LogStreamHeader))]),
		})
	}
	return page, err
}

func number(text string) uint32 {
	n, _ := strconv.ParseUint(text, 10, 32)
	return uint32(n)
}
