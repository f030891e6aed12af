package content

import (
	"cmp"
	"context"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The batches that one transfer has under way. The most fills a link of 1 Gb/s whose round trip takes 200 ms.
const leastUnderWay, mostUnderWay = 2, 32

// Pipeline moves chunks batch by batch. It calls prepare for each in turn, and runs what that returns beside others.
//
// It has about as many under way as ended in the last second. That covers a fast link's round trip, and on a slow
// one a transfer neither fills memory nor makes the next one wait long.
func Pipeline(ctx context.Context, chunks []*pb.Chunk, prepare func([]*pb.Chunk) func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var recent []time.Time
	var failure error
	ended, underWay := make(chan error), 0
	await := func() {
		if failure = cmp.Or(failure, <-ended); failure != nil {
			cancel()
		}
		underWay, recent = underWay-1, append(recent, time.Now())
		for time.Since(recent[0]) > time.Second && len(recent) > 1 {
			recent = recent[1:]
		}
	}
	for _, batch := range Batches(chunks) {
		for underWay >= min(leastUnderWay+len(recent), mostUnderWay) {
			await()
		}
		if ctx.Err() != nil {
			break
		}
		move := prepare(batch)
		underWay++
		go func() { ended <- move(ctx) }()
	}
	for underWay > 0 {
		await()
	}
	return cmp.Or(failure, ctx.Err())
}
