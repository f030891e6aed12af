package warmpool

import (
	"context"
	"slices"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

// downloadsLast bounds how long runners start from a release that GitHub has replaced.
// GitHub says of a download's token only that it is short-lived, so a list with tokens is fetched anew much sooner.
const downloadsLast, tokensLast = time.Hour, time.Minute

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
	if !time.Now().Before(d.next) && hasTokens(d.list) {
		d.list = nil
	}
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
			if hasTokens(list) {
				d.next = time.Now().Add(tokensLast)
			}
		}
	})
	return d.list
}

func hasTokens(list []*pb.RunnerDownload) bool {
	return slices.ContainsFunc(list, func(d *pb.RunnerDownload) bool { return d.GetToken() != "" })
}
