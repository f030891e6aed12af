//go:build linux

package agent

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// scanAnswerWithin is how long a caller is kept waiting before it is told to ask again.
const scanAnswerWithin = time.Second

// share is the latest scan made for one kind of reader.
type share struct {
	mu     sync.Mutex
	latest *sharedScan
}

// sharedScan's results may be read once done is closed.
type sharedScan struct {
	id      string
	cancel  context.CancelFunc
	done    chan struct{}
	encoded *content.Encoded
	err     error
}

// serveChunks answers the one member that a directory's order names as its reader, and the users of its keyspace.
func (a *agent) serveChunks(ctx context.Context, req remote.Request) ([]byte, error) {
	name, part, _ := strings.Cut(req.GetGrant(), "/")
	w := a.worker(name)
	var s *share
	switch order := w.currentOrder(); {
	case order.GetReader() == req.Caller && part == imagePart:
		s = &w.imageShare
	case order.GetReader() == req.Caller && part == dumpPart:
		s = &w.dumpShare
	case order.GetReader() == req.Caller:
		s = &w.share
	case order != nil && a.admits(ctx, req.Caller, order.GetKeyspace()):
		if s = &w.visit; part == fleet.WholeDirectory {
			s = &w.wholeVisit
		}
	default:
		// The target's assignment can arrive before ours.
		return nil, fleet.Refuse(fleet.TryLater, "%s has no order to let %s read %.200q", a.name, req.Caller, req.GetGrant())
	}
	switch req.Op {
	case remote.OpScan:
		return w.serveScan(ctx, s, req)
	case remote.OpGet:
		scan := s.finished()
		if scan == nil {
			// This agent has restarted since the scan. Scanning again finds the same chunks, or most of them.
			w.beginScan(ctx, s, "", false)
			return nil, fleet.Refuse(fleet.TryLater, "%s is scanning the directory", a.name)
		}
		return req.Answer(ctx, content.FirstOf(scan.encoded.Read, w.treeOf(s).Read))
	}
	return nil, fleet.Refuse(fleet.Invalid, "a member has no operation %.20q", req.Op)
}

func (w *worker) treeOf(s *share) *content.Tree {
	if s == &w.imageShare || s == &w.dumpShare {
		return w.image.Tree
	}
	return w.tree
}

func (s *share) finished() *sharedScan {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.latest == nil || !s.latest.isDone() {
		return nil
	}
	return s.latest
}

func (s *sharedScan) isDone() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

// visible is what a user who asks for a directory gets: a subtask's output so far, or all of a program's.
func (w *worker) visible(ctx context.Context, now *pb.Manifest) (*pb.Manifest, error) {
	order := w.currentOrder()
	if !order.GetSubtask() {
		return now, nil
	}
	spec, err := w.agent.spec(ctx, order)
	if err != nil {
		return nil, err
	}
	output, err := w.changes(ctx, spec, now, spec.GetBatch().GetOutputs())
	return cmp.Or(output, content.Empty(0)), err
}

func (w *worker) serveScan(ctx context.Context, s *share, req remote.Request) ([]byte, error) {
	v := w.ownView()
	stopped := v.current && v.order.GetGoal() == pb.Goal_GOAL_STOP && !v.facts.Alive
	if !v.facts.Filled || req.GetFinal() && !stopped || s == &w.imageShare && v.facts.ImageDue || s == &w.dumpShare && w.dumped.Load() == nil {
		return nil, fleet.Refuse(fleet.TryLater, "the directory is not ready to be read")
	}
	scan := w.beginScan(ctx, s, req.GetScan(), req.GetFinal())
	select {
	case <-scan.done:
		if scan.err != nil {
			return nil, fleet.Refuse(fleet.Conflict, "%s", brief(scan.err.Error()))
		}
		return bus.Encode(&pb.BlobReply{Manifest: scan.encoded.ID})
	case <-time.After(scanAnswerWithin):
		return bus.Encode(&pb.BlobReply{})
	}
}

// beginScan returns the scan with this id, starting it if it is new. The id "" accepts any.
func (w *worker) beginScan(ctx context.Context, s *share, id string, final bool) *sharedScan {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.latest; last != nil {
		// Users who ask at the same time share a scan.
		if last.id == id || id == "" || (s == &w.visit || s == &w.wholeVisit) && !last.isDone() {
			return last
		}
		last.cancel()
	}
	ctx, cancel := context.WithCancel(ctx)
	scan := &sharedScan{id: id, cancel: cancel, done: make(chan struct{})}
	s.latest = scan
	go func() {
		defer cancel()
		defer close(scan.done)
		if s == &w.dumpShare {
			scan.encoded, scan.err = content.Encode(cmp.Or(w.dumped.Load(), content.Empty(0)))
			return
		}
		ctx, end := tracing.Start(ctx, w.agent.tracer, "scan", attribute.String("program", w.currentOrder().GetName()), attribute.Bool("final", final))
		var scanned *content.Scanned
		var err error
		if s == &w.imageShare {
			scanned, err = w.scanImage(ctx, final)
		} else {
			scanned, err = w.tree.Scan(ctx, content.ScanOptions{Writing: w.writing})
		}
		if err == nil && s == &w.visit {
			scanned.Manifest, err = w.visible(ctx, scanned.Manifest)
		}
		if scan.err = err; err != nil {
			end(err)
			return
		}
		scan.encoded, scan.err = content.Encode(scanned.Manifest)
		end(scan.err, tracing.Bytes("bytes_read", scanned.ReadBytes))
	}()
	return scan
}

// writing lists the files that the directory's processes have open for writing.
func (w *worker) writing() (files content.Writers, complete bool) {
	v := w.ownView()
	alive := v.Alive
	if v.Kept != nil {
		alive = append(alive, v.Kept)
	}
	if len(alive) == 0 {
		return nil, true
	}
	found, err := w.agent.finder.Find()
	var pids []int
	for _, run := range alive {
		pids = append(pids, found[proc.Tag(run.GetTag())]...)
	}
	files, complete = proc.Writing(pids)
	return files, complete && err == nil
}
