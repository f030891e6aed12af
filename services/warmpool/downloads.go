package warmpool

import (
	"context"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

// downloadsLast bounds how long runners start from a release that GitHub has replaced.
const downloadsLast = time.Hour

// downloads are where GitHub's own runner program is to be had.
type downloads struct {
	list    []*pb.RunnerDownload
	err     error
	running bool
	next    time.Time
}

// downloadsOf returns the last list, if any, and asks for a new one when that is due.
func (s *service) downloadsOf(ctx context.Context, src *source) []*pb.RunnerDownload {
	d := &src.downloads
	if d.running || time.Now().Before(d.next) {
		return d.list
	}
	d.running = true
	s.asyncFor(ctx, src, func(ctx context.Context, client *actions.Client) func() {
		list, err := client.Downloads(ctx)
		return func() {
			if d.running, d.err, d.next = false, err, time.Now().Add(s.PollEvery); err == nil {
				d.list, d.next = list, time.Now().Add(downloadsLast)
			}
		}
	})
	return d.list
}
