package client

import (
	"context"
	"crypto/tls"
	"errors"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/doctor"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	serviceWithin = 3 * time.Second
	// A certificate is renewed with a month left, so one this near its end is not being renewed.
	certificateLow = 14 * 24 * time.Hour
)

// DoctorOptions says what to check.
type DoctorOptions struct {
	// Member leaves the other members out.
	Member string
	// Release is the caller's own, to compare with the leader's.
	Release string
}

// Doctor checks the bus, the services and the members. What is wrong is a finding, not an error.
func (c *Client) Doctor(ctx context.Context, opts DoctorOptions) (*pb.Checkup, error) {
	findings := []*pb.Finding{c.checkBus()}
	status, err := c.Status(ctx)
	if errors.Is(err, ErrUnavailable) {
		return &pb.Checkup{Findings: append(findings, doctor.Fail("leader", "none answers",
			"start `sublet up` or `sublet serve leader`; on a bus of three servers, two must be running"))}, nil
	}
	if err != nil {
		return nil, err
	}
	findings = append(findings, doctor.OK("leader", "%s, in epoch %d", status.GetLeader(), status.GetEpoch()))
	if opts.Release != "" {
		findings = append(findings, doctor.Version(opts.Release, status.GetRelease(), "here"))
	}
	members, err := c.Members(ctx, MemberOptions{})
	if err != nil {
		return nil, err
	}
	var names []string
	for _, m := range members {
		names = append(names, m.GetName())
	}
	switch {
	case opts.Member == c.caller && !slices.Contains(names, c.caller):
		findings = append(findings, doctor.Fail("members", c.caller+" has enrolled, but its agent has never been heard",
			"run `sublet serve agent` here"))
	case opts.Member != "" && !slices.Contains(names, opts.Member):
		return nil, fleet.Refuse(fleet.NotFound, "no member %.80q; %s",
			opts.Member, suggest.Hint(opts.Member, "members", names))
	case len(members) == 0:
		findings = append(findings, doctor.Warn("members", "there are none", "add one with `sublet invite member`"))
	}
	if !c.asMember {
		findings = append(findings, c.checkServices(ctx)...)
	}
	for _, m := range members {
		if opts.Member == "" || opts.Member == m.GetName() {
			findings = append(findings, doctor.Member(m, status.GetRelease())...)
		}
	}
	return &pb.Checkup{Findings: findings}, ctx.Err()
}

func (c *Client) checkBus() *pb.Finding {
	rtt, errRTT := c.conn.RTT()
	state, errTLS := c.conn.TLSConnectionState()
	if err := errors.Join(errRTT, errTLS); err != nil {
		return doctor.Fail("bus", "it stopped answering: "+err.Error(), "check the network to "+c.where())
	}
	ends := state.PeerCertificates[0].NotAfter
	if time.Until(ends) < certificateLow {
		return doctor.Warn("bus", "the certificate of "+c.conn.ConnectedAddr()+" ends on "+ends.Format(time.DateOnly),
			"keep `sublet up` or `sublet serve bus` running in the fleet's own home, which renews it; "+
				"an existing cluster's is its admin's to renew")
	}
	return doctor.OK("bus", "%s over %s, %.1f ms away, with a certificate good until %s",
		c.conn.ConnectedAddr(), tls.VersionName(state.Version), rtt.Seconds()*1000, ends.Format(time.DateOnly))
}

func (c *Client) checkServices(ctx context.Context) []*pb.Finding {
	// A refusal shows as well as an answer that a service is there.
	answers := func(verdict func(
		check, detail, fix string,
	) *pb.Finding, service, verb string, req proto.Message, without, fix string) *pb.Finding {
		ctx, cancel := context.WithTimeout(ctx, serviceWithin)
		defer cancel()
		if _, err := call(ctx, c, verb, req, &emptypb.Empty{}); err != nil && Code(err) == 0 {
			return verdict(service, "it does not answer, so "+without, fix)
		}
		return doctor.OK(service, "it answers")
	}
	findings := make([]*pb.Finding, 5)
	var checks sync.WaitGroup
	checks.Go(func() {
		findings[0] = answers(doctor.Fail, "metrics", bus.Trace, &pb.TraceRequest{},
			"traces, history and the dashboard cannot be read", "run `sublet serve metrics` in the fleet's own home")
	})
	checks.Go(func() {
		findings[4] = answers(doctor.Fail, "store", bus.Logs, &pb.LogsRequest{},
			"nothing can be shipped, snapshotted or read from logs", "run `sublet serve store` in the fleet's own home")
	})
	checks.Go(func() {
		findings[1] = answers(doctor.Fail, "registrar", bus.Enforce, &emptypb.Empty{},
			"nobody can be cut off, and only other servers enrol",
			"run `sublet up` or `sublet serve bus` in the fleet's own home")
	})
	checks.Go(func() {
		findings[3] = answers(doctor.Warn, "priority", bus.Usage, &pb.ListRequest{}, "fair shares stay as they were",
			"run `sublet serve priority` in the fleet's own home")
	})
	checks.Go(func() {
		list, err := call(ctx, c, bus.Stores, &emptypb.Empty{}, &pb.StoreList{})
		if findings[2] = doctor.Stores(list.GetStores()); err != nil {
			findings[2] = doctor.Fail("stores", err.Error(), "see the log of the bus's servers")
		}
	})
	checks.Wait()
	return findings
}
