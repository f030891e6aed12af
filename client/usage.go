package client

import (
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Usage returns the fair-share tree with everyone's decayed usage, and what each person has lent and borrowed.
func (c *Client) Usage(ctx context.Context) (*pb.UsageReport, error) {
	parts, err := gather(ctx, c, bus.Usage, &pb.ListRequest{}, &pb.UsagePage{}, func(page *pb.UsagePage) []*pb.UsageReport {
		return []*pb.UsageReport{page.GetReport()}
	})
	if err != nil {
		return nil, err
	}
	report := &pb.UsageReport{}
	for _, part := range parts {
		proto.Merge(report, part)
	}
	return report, nil
}
