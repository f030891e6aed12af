//go:build linux

package workdir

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
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
)

// scanAnswerWithin is how long a caller is kept waiting before it is told to ask again.
const scanAnswerWithin = time.Second

// A move's target asks for a directory by its name, and after a slash for its dump, or for as much of its last dump as
// has been written.
const filesPart, dumpPart, dumpingPart = "", "image", "dump"

// A user asks for what `get` shows, or for every file.
const outputForUsers, wholeForUsers = "users/output", "users/whole"

// export is one way to read a directory, and the latest scan that was made for it.
type export struct {
	tree *content.Tree
	list func(ctx context.Context, j Job, final bool) (*content.Scanned, error)
	// shared lets those who ask at the same time have the same scan.
	shared bool

	mu     sync.Mutex
	latest *scan
}

// scan's results may be read once done is closed.
type scan struct {
	id      string
	cancel  context.CancelFunc
	done    chan struct{}
	encoded *content.Encoded
	err     error
}

func newExports(d *Dir) map[string]*export {
	files := func(ctx context.Context, j Job, final bool) (*content.Scanned, error) {
		return traceScan(ctx, d, j, final, func(ctx context.Context) (*content.Scanned, error) {
			return d.Scan(ctx, j, content.ScanOptions{Writing: d.Writing})
		})
	}
	// A user gets a subtask's output so far, or all of a program's directory.
	output := func(ctx context.Context, j Job, final bool) (*content.Scanned, error) {
		scanned, err := files(ctx, j, final)
		if err != nil || !j.Order.GetSubtask() {
			return scanned, err
		}
		if j, err = d.Member.WithSpec(ctx, j); err == nil {
			scanned.Manifest, err = d.Output(ctx, j, scanned.Manifest, j.Spec.GetBatch().GetOutputs())
		}
		return scanned, err
	}
	// A first dump is listed whatever has run since, and a final one only if nothing has.
	dump := func(ctx context.Context, j Job, final bool) (*content.Scanned, error) {
		return traceScan(ctx, d, j, final, func(ctx context.Context) (*content.Scanned, error) {
			if description, _ := d.Dump.Describe(); description == nil || final && !d.Dump.Current() {
				return &content.Scanned{}, nil
			}
			return d.Dump.Tree.Scan(ctx, content.ScanOptions{})
		})
	}
	dumping := func(context.Context, Job, bool) (*content.Scanned, error) {
		return &content.Scanned{Manifest: d.dumping.Load()}, nil
	}
	return map[string]*export{
		filesPart:      {tree: d.Tree, list: files},
		dumpPart:       {tree: d.Dump.Tree, list: dump},
		dumpingPart:    {tree: d.Dump.Tree, list: dumping},
		outputForUsers: {tree: d.Tree, list: output, shared: true},
		wholeForUsers:  {tree: d.Tree, list: files, shared: true},
	}
}

func traceScan(
	ctx context.Context, d *Dir, j Job, final bool, scan func(context.Context) (*content.Scanned, error),
) (*content.Scanned, error) {
	ctx, end := d.Member.Trace(ctx, j, "scan")
	scanned, err := scan(ctx)
	end(err, attribute.Bool("final", final), tracing.Bytes("bytes_read", cmp.Or(scanned, &content.Scanned{}).ReadBytes))
	return scanned, err
}

// PublishDump lets a move's target fetch a dump while it is being written, which it is until written is closed.
func (d *Dir) PublishDump(ctx context.Context, written <-chan struct{}) {
	_ = d.Dump.Tree.Follow(ctx, criu.Memory, written, d.dumping.Store) // Then the final scan reads it all.
	d.dumping.Store(nil)
}

// Serve answers the one member that a directory's order names as its reader, and the users of its keyspace.
func (m *Member) Serve(ctx context.Context, req remote.Request) ([]byte, error) {
	name, part, _ := strings.Cut(req.GetGrant(), "/")
	found, _ := m.dirs.Load(name)
	d, open := found.(*Dir)
	var j Job
	if open {
		j = d.Job()
	}
	switch {
	case j.Order != nil && j.Order.GetReader() == req.Caller:
		if part != dumpPart && part != dumpingPart {
			part = filesPart
		}
	case j.Order == nil || !m.Admits(ctx, req.Caller, j.Order.GetKeyspace()):
		// The target's assignment can arrive before ours.
		return nil, fleet.Refuse(fleet.TryLater, "%s has no order to let %s read %.200q", m.Name, req.Caller, req.GetGrant())
	case part == definition.WholeDirectory:
		part = wholeForUsers
	default:
		part = outputForUsers
	}
	switch e := d.exports[part]; req.Op {
	case remote.OpScan:
		stopped := j.Current && j.Order.GetGoal() == pb.Goal_GOAL_STOP && !j.Facts.Alive
		if !j.Facts.Filled || req.GetFinal() && !stopped ||
			part == dumpPart && j.Facts.DumpDue || part == dumpingPart && d.dumping.Load() == nil {
			return nil, fleet.Refuse(fleet.TryLater, "the directory is not ready to be read")
		}
		return e.begin(ctx, j, req.GetScan(), req.GetFinal()).answer()
	case remote.OpGet:
		// If this agent has restarted since the scan, scanning again finds the same chunks, or most of them.
		if s := e.begin(ctx, j, "", false); s.isDone() {
			return req.Answer(ctx, content.FirstOf(s.encoded.Read, e.tree.Read))
		}
		return nil, fleet.Refuse(fleet.TryLater, "%s is scanning the directory", m.Name)
	}
	return nil, fleet.Refuse(fleet.Invalid, "a member has no operation %.20q", req.Op)
}

// begin returns the scan with this id, starting it if it is new. The id "" accepts any.
func (e *export) begin(ctx context.Context, j Job, id string, final bool) *scan {
	e.mu.Lock()
	defer e.mu.Unlock()
	if last := e.latest; last != nil {
		if last.id == id || id == "" || e.shared && !last.isDone() {
			return last
		}
		last.cancel()
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &scan{id: id, cancel: cancel, done: make(chan struct{})}
	e.latest = s
	go func() {
		defer cancel()
		defer close(s.done)
		var scanned *content.Scanned
		if scanned, s.err = e.list(ctx, j, final); s.err == nil {
			s.encoded, s.err = content.Encode(cmp.Or(scanned.Manifest, content.Empty(0)))
		}
	}()
	return s
}

func (s *scan) isDone() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

func (s *scan) answer() ([]byte, error) {
	select {
	case <-s.done:
		if s.err != nil {
			return nil, fleet.Refuse(fleet.Conflict, "%s", reconcile.Brief(s.err.Error()))
		}
		return bus.Encode(&pb.BlobReply{Manifest: s.encoded.ID})
	case <-time.After(scanAnswerWithin):
		return bus.Encode(&pb.BlobReply{})
	}
}
