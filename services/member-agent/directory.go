//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

func (w *worker) recordFile() string { return filepath.Join(w.files.Path, "directory.json") }

// amend changes the directory's record, on disk first.
func (w *worker) amend(change func(*pb.DirectoryRecord)) error {
	record := proto.CloneOf(w.currentState().record)
	record.Format, record.User = recordFormat, cmp.Or(w.currentState().user, record.GetUser())
	change(record)
	if err := errors.Join(os.MkdirAll(w.files.Path, 0o700), writeRecord(w.recordFile(), record)); err != nil {
		return fmt.Errorf("could not write its record: %w", err)
	}
	w.update(func(s *state) { s.record = record })
	return nil
}

// prepare squares the record with the order, and fetches the order's spec.
func (w *worker) prepare(ctx context.Context) error {
	w.mu.Lock()
	s, released := w.state, w.released
	w.mu.Unlock()
	if s.failed() || s.order == nil && released {
		return nil
	}
	if orphan := s.order == nil && !w.agent.lineage.spares(w.name); orphan != (s.record.GetOrphanedAt() != 0) {
		if orphan {
			w.agent.Log.Warn("the leader no longer mentions a directory; it is kept for a day", "directory", w.files.Work)
		}
		err := w.amend(func(r *pb.DirectoryRecord) {
			if r.OrphanedAt = 0; orphan {
				r.OrphanedAt = time.Now().Unix()
			}
		})
		if err != nil {
			return err
		}
	}
	if s.order == nil {
		return nil
	}
	if err := w.checkEstablished(s); err != nil {
		return err
	}
	// A stop needs no spec, and must not wait for a leader to supply one.
	if s.spec != nil || s.order.GetGoal() == pb.Goal_GOAL_STOP {
		return nil
	}
	spec, err := w.agent.spec(ctx, s.order)
	if err == nil {
		w.update(func(s *state) { s.spec, s.user = w.agent.demote(spec, s.order), spec.GetUser() })
		w.changed(reconcile.Wait)
	}
	return err
}

// checkEstablished keeps a guest from starting afresh, unnoticed, in place of state that has gone.
func (w *worker) checkEstablished(s state) error {
	dir := s.order.GetDirectory()
	if !dir.GetEstablished() && !s.record.GetWhole() {
		return nil
	}
	if _, err := os.Lstat(w.files.Work); errors.Is(err, fs.ErrNotExist) {
		w.update(func(s *state) { s.record, s.filled = &pb.DirectoryRecord{}, false })
		return workdir.ErrLost
	}
	if s.record.GetWhole() {
		return nil
	}
	// Only the record was lost, and the leader remembers what it said.
	return w.amend(func(r *pb.DirectoryRecord) { r.Whole, r.Shipped = true, dir.GetShipped() })
}

func (a *agent) spec(ctx context.Context, order *pb.Order) (*pb.Spec, error) {
	id := order.GetSpec()
	if spec, ok := a.specs.Get(id); ok && spec.GetShip() == order.GetShip() {
		return spec, nil
	}
	spec := &pb.Spec{}
	err := bus.Call(ctx, a.control, bus.API(a.name, bus.Spec), &pb.NameRequest{Name: id}, spec)
	if fleet.CodeOf(err) == fleet.Forbidden {
		// The order has been withdrawn or given another spec, and word of that is on its way.
		err = errors.Join(errAgain, err)
	}
	if err == nil {
		a.specs.Add(id, spec)
	}
	return spec, err
}

func (w *worker) persist(ctx context.Context, v view) (err error) {
	_, end := tracing.Start(ctx, w.agent.tracer, "make durable", v.attributes()...)
	defer func() { end(err) }()
	if err := w.files.Persist(); err != nil {
		return fmt.Errorf("could not make its directory durable: %w", err)
	}
	return w.amend(func(r *pb.DirectoryRecord) { r.Whole, r.Shipped = true, v.shipped() })
}
