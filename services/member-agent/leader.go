//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const (
	rememberedVisitors = 256
	// admittedFor does not delay a revocation, which the bus enforces.
	admittedFor = time.Minute
	// A registration is asked for once in each try at starting, so that the owner is looked at anew after a long wait.
	registerWithin, registerAgainAfter = 2 * time.Second, 500 * time.Millisecond
)

// leader asks the leader for what only it knows.
type leader struct {
	conn     *nats.Conn
	member   string
	specs    *lru.Cache[string, *pb.Spec]
	visitors *lru.Cache[[3]string, time.Time]
}

func newLeader(conn *nats.Conn, member string) *leader {
	// They refuse only a size of nothing.
	specs, _ := lru.New[string, *pb.Spec](2 * fleet.MaxPerMember)
	visitors, _ := lru.New[[3]string, time.Time](rememberedVisitors)
	return &leader{conn, member, specs, visitors}
}

// ask is for what a member may know only while it has an order.
func (l *leader) ask(ctx context.Context, op string, req, reply proto.Message) error {
	err := bus.Call(ctx, l.conn, bus.API(l.member, op), req, reply)
	if fleet.CodeOf(err) == fleet.Forbidden {
		// The order has been withdrawn or given another spec, and word of that is on its way.
		return errors.Join(reconcile.ErrAgain, err)
	}
	return err
}

func (l *leader) Spec(ctx context.Context, order *pb.Order) (*pb.Spec, error) {
	id := order.GetSpec()
	if spec, ok := l.specs.Get(id); ok && spec.GetShip() == order.GetShip() {
		return spec, nil
	}
	spec := &pb.Spec{}
	err := l.ask(ctx, bus.Spec, &pb.NameRequest{Name: id}, spec)
	if err == nil {
		l.specs.Add(id, spec)
	}
	return spec, err
}

func (l *leader) Secrets(ctx context.Context, spec *pb.Spec) (map[string][]byte, error) {
	opened := &pb.SecretValues{}
	if err := l.unseal(ctx, &pb.UnsealRequest{Spec: spec.GetId()}, opened); err != nil {
		return nil, fmt.Errorf("could not be given its secrets: %w", err)
	}
	return opened.GetValues(), nil
}

// dumpKey fetches the key under which a directory's dumps are stored.
func (l *leader) dumpKey(ctx context.Context, directory string) (seal.Key, error) {
	key := &wrapperspb.BytesValue{}
	if err := l.unseal(ctx, &pb.UnsealRequest{Directory: directory}, key); err != nil {
		return nil, fmt.Errorf("could not be given the key to its dumps: %w", err)
	}
	return key.GetValue(), nil
}

func (l *leader) unseal(ctx context.Context, req *pb.UnsealRequest, into proto.Message) error {
	key, reply := seal.NewKey(), &pb.UnsealReply{}
	req.BoxKey = key.Public()
	if err := l.ask(ctx, bus.Unseal, req, reply); err != nil {
		return err
	}
	return key.Open(reply.GetSealed(), into)
}

// Register is answered by the warm-pool service.
func (l *leader) Register(ctx context.Context, order *pb.Order) (string, error) {
	asking, cancel := context.WithTimeout(ctx, registerWithin)
	defer cancel()
	key, reply, opened := seal.NewKey(), &pb.JitReply{}, &pb.JitConfig{}
	req := &pb.JitRequest{Keyspace: order.GetKeyspace(), Name: order.GetName(), BoxKey: key.Public()}
	err := bus.Request(asking, l.conn, bus.API(l.member, bus.Jit), req, reply)
	if fleet.CodeOf(err) == fleet.TryLater || bus.Transient(err) {
		// After a silence it asks again at once, so as to be there when a slow GitHub answers.
		bus.Pause(asking, registerAgainAfter)
		return "", errors.Join(reconcile.ErrAgain, err)
	}
	if err == nil {
		err = key.Open(reply.GetSealed(), opened)
	}
	if err != nil {
		return "", fmt.Errorf("could not be registered: %w", err)
	}
	return opened.GetConfig(), nil
}

// admits reports whether a caller may reach into this member's guests of a keyspace.
func (l *leader) admits(ctx context.Context, caller, keyspace string) bool {
	return l.mayRead(ctx, caller, keyspace, "")
}

// mayRead is admits or, given a manifest, whether the caller is a member that has been granted that layer.
func (l *leader) mayRead(ctx context.Context, caller, keyspace, manifest string) bool {
	question := [3]string{caller, keyspace, manifest}
	if at, ok := l.visitors.Get(question); ok && time.Since(at) < admittedFor {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, reconcile.AnswerWithin)
	defer cancel()
	req, reply := &pb.GrantRequest{Caller: caller, Keyspace: keyspace, Manifest: manifest}, &pb.GrantReply{}
	if l.ask(ctx, bus.Visitor, req, reply) == nil && reply.GetGranted() {
		l.visitors.Add(question, time.Now())
	}
	return reply.GetGranted()
}
