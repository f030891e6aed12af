//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// secrets fetches a spec's secrets once for each attempt. They are kept only in memory.
func (w *worker) secrets(ctx context.Context, v view) (map[string][]byte, error) {
	if known := w.currentState().attempt.secrets; len(v.spec.GetSecrets()) == 0 || known != nil {
		return known, nil
	}
	opened := &pb.SecretValues{}
	if err := w.unseal(ctx, &pb.UnsealRequest{Spec: v.spec.GetId()}, opened); err != nil {
		return nil, fmt.Errorf("could not be given its secrets: %w", err)
	}
	w.update(func(s *state) {
		// An exec asks from outside the worker, which may have gone on to another attempt.
		if s.order.GetAttempt() == v.order.GetAttempt() {
			s.attempt.secrets = opened.GetValues()
		}
	})
	return opened.GetValues(), nil
}

// dumpKey fetches the key under which the directory's images are stored.
func (w *worker) dumpKey(ctx context.Context) (seal.Key, error) {
	key := &wrapperspb.BytesValue{}
	if err := w.unseal(ctx, &pb.UnsealRequest{Directory: w.name}, key); err != nil {
		return nil, fmt.Errorf("could not be given the key to its dumps: %w", err)
	}
	return key.GetValue(), nil
}

func (w *worker) unseal(ctx context.Context, req *pb.UnsealRequest, into proto.Message) error {
	key, reply := seal.NewKey(), &pb.UnsealReply{}
	req.BoxKey = key.Public()
	err := bus.Call(ctx, w.agent.control, bus.API(w.agent.name, bus.Unseal), req, reply)
	if fleet.CodeOf(err) == fleet.Forbidden {
		// The order has been withdrawn or given another spec, and word of that is on its way.
		err = errors.Join(errAgain, err)
	}
	if err != nil {
		return err
	}
	return key.Open(reply.GetSealed(), into)
}

// jitVariable is where GitHub's runner looks for its configuration. An argument would show it to everyone on the machine.
const jitVariable = "ACTIONS_RUNNER_INPUT_JITCONFIG"

// A registration is asked for once in each try at starting, so that the owner is looked at anew after any long wait.
const registerWithin, registerAgainAfter = 2 * time.Second, 500 * time.Millisecond

// jitConfig has a runner registered, as late as can be. It returns "" for other work.
func (w *worker) jitConfig(ctx context.Context, v view) (string, error) {
	if v.spec.GetPool() == "" {
		return "", nil
	}
	w.say("waits for the warm-pool service to register it")
	asking, cancel := context.WithTimeout(ctx, registerWithin)
	defer cancel()
	key, reply, opened := seal.NewKey(), &pb.JitReply{}, &pb.JitConfig{}
	err := bus.Request(asking, w.agent.control, bus.API(w.agent.name, bus.Jit),
		&pb.JitRequest{Keyspace: v.order.GetKeyspace(), Name: v.order.GetName(), BoxKey: key.Public()}, reply)
	if fleet.CodeOf(err) == fleet.TryLater || bus.Transient(err) {
		// After a silence it asks again at once, so as to be there when a slow GitHub answers.
		bus.Pause(asking, registerAgainAfter)
		return "", errors.Join(errAgain, err)
	}
	if err == nil {
		err = key.Open(reply.GetSealed(), opened)
	}
	if err != nil {
		return "", fmt.Errorf("could not be registered: %w", err)
	}
	return opened.GetConfig(), nil
}
