//go:build linux

package rewind

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/rewind/writes"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

// A history ends with its agent, and stays behind when a process moves. So where it would have the logs cut is also
// kept in a file beside the directory, and in each dump. That file may be out of date, so it is believed only while
// every other file is as it was, and the logs have only grown.

const (
	marksFile     = "marks"
	maxMarksBytes = 1 << 20
	// Marks are made no more often than marksEvery, and take at most one part in marksShare of the time.
	marksEvery, marksShare = 2 * time.Second, 100
)

// marks say how long the logs were when the guest last finished a file.
type marks struct {
	// Start means that it had finished none since it started here.
	Start bool `json:"start"`
	// Others is a digest of the names, sizes and times of the files that are no logs.
	Others []byte          `json:"others"`
	Logs   map[string]mark `json:"logs"`
}

type mark struct {
	// Cut is -1 for a log that came later, and nil for one that is to be left whole.
	Cut *int64 `json:"cut"`
	// Size and Tail are as they were when the mark was made.
	Size int64  `json:"size"`
	Tail []byte `json:"tail"`
	// Reopened means that it is closed between its rows.
	Reopened bool `json:"reopened"`
}

// listing is a directory's files, and how those that are open are being written.
type listing struct {
	dir     string
	files   []namedFile
	open    map[string]pb.WriteMode
	history *writes.History
}

func (l listing) isLog(name string) bool {
	grows := l.open[name] == pb.WriteMode_WRITE_MODE_APPEND ||
		l.open[name] == pb.WriteMode_WRITE_MODE_SEQUENTIAL && writes.Log(name)
	return l.history.Appended(name) || grows && !writes.Checkpoint(name) && !l.history.Rewritten(name)
}

// split returns the logs, among which it counts those that earlier marks know to be closed between their rows, and the
// digest of the rest. quiet is false if any of the rest is open.
func (l listing) split(known map[string]mark) (logs []namedFile, others []byte, quiet bool) {
	digest, quiet := sha256.New(), true
	for _, f := range l.files {
		if l.isLog(f.name) || known[f.name].Reopened && !l.history.Rewritten(f.name) {
			logs = append(logs, f)
			continue
		}
		_, isOpen := l.open[f.name]
		quiet = quiet && !isOpen
		_, _ = fmt.Fprintf(digest, "%q %d %d\n", f.name, f.Size(), f.ModTime().UnixNano()) // A hash takes everything.
	}
	return logs, digest.Sum(nil), quiet
}

// mark returns nil while a file is open that is no log, since that may be finished without another write.
func (l listing) mark(last writes.Moment) *marks {
	logs, others, quiet := l.split(nil)
	root, err := os.OpenRoot(l.dir)
	if err != nil {
		return nil
	}
	defer root.Close()
	if !quiet {
		return nil
	}
	m := &marks{Start: last == writes.Moment{}, Others: others, Logs: map[string]mark{}}
	for _, f := range logs {
		log := mark{Size: f.Size(), Tail: writes.Tail(root, f.name, f.Size()), Reopened: l.history.Appended(f.name)}
		// The row of the step that was saved may be yet to come.
		settled := l.history.Settled(f.name, last)
		l.history.CatchUp()
		if size, known := l.history.SizeAt(f.name, last); known && settled {
			log.Cut = &size
		}
		m.Logs[f.name] = log
	}
	return m
}

// cuts is as the function of that name. ok is false if the marks do not hold for these files, or there are none.
func (m *marks) cuts(l listing) (gone []string, sizes map[string]int64, ok bool) {
	logs, others, _ := l.split(m.Logs)
	root, err := os.OpenRoot(l.dir)
	if err != nil {
		return nil, nil, false
	}
	defer root.Close()
	sizes, found := map[string]int64{}, 0
	for _, f := range logs {
		log, marked := m.Logs[f.name]
		if !marked {
			gone = append(gone, f.name)
			continue
		}
		switch found++; {
		case f.Size() < log.Size || !bytes.Equal(writes.Tail(root, f.name, max(log.Size, 0)), log.Tail):
			return nil, nil, false
		case log.Cut == nil:
		case *log.Cut < 0:
			gone = append(gone, f.name)
		case *log.Cut < f.Size():
			sizes[f.name] = *log.Cut
		}
	}
	if found != len(m.Logs) || !bytes.Equal(others, m.Others) {
		return nil, nil, false
	}
	return gone, sizes, true
}

// inheritedMarks returns those that an earlier agent or another member has made, or nil.
func (t *Tracker) inheritedMarks() *marks {
	if t.ownMarks {
		return nil
	}
	m := &marks{}
	if raw, err := workdir.ReadAtMost(t.dir.Path, marksFile, maxMarksBytes); err != nil || json.Unmarshal(raw, m) != nil {
		return nil
	}
	return m
}

// inheritedCuts says what those marks would have cut, if they still hold.
func (t *Tracker) inheritedCuts(
	ctx context.Context, m *marks, open map[string]pb.WriteMode,
) (gone []string, sizes map[string]int64, ok bool) {
	if m == nil {
		return nil, nil, false
	}
	return m.cuts(listing{t.dir.Work, t.listFiles(ctx), open, t.history.Load()})
}

// KeepMarks brings the marks of a running guest up to date, if it has got on since they were made.
func (t *Tracker) KeepMarks(ctx context.Context) {
	history, began := t.history.Load(), time.Now()
	if history == nil || began.Before(t.marksDue) {
		return
	}
	stage := history.Stage()
	if t.marked != nil && *t.marked == stage || !history.CompleteSince(stage.Last) {
		return
	}
	defer func() { t.marksDue = time.Now().Add(max(marksEvery, marksShare*time.Since(began))) }()
	// A file that is written during the listing is then either still open, or has changed the last moment.
	l := listing{t.dir.Work, t.listFiles(ctx), map[string]pb.WriteMode{}, history}
	writers, complete := t.dir.Writing()
	for _, f := range l.files {
		if mode, isOpen := writers[content.IDOf(f)]; isOpen {
			l.open[f.name] = mode
		}
	}
	if history.CatchUp(); !complete || history.LastFinished(writes.Own) != stage.Last {
		return
	}
	t.marked = &stage
	if inherited := t.inheritedMarks(); inherited != nil {
		if _, _, hold := inherited.cuts(l); hold {
			return
		}
	}
	last := history.LastFinished(func(name string) bool { _, isOpen := l.open[name]; return !isOpen && writes.Own(name) })
	if m := l.mark(last); m != nil && history.CompleteSince(last) {
		raw, _ := json.Marshal(m) // It holds nothing that JSON lacks.
		t.ownMarks = os.WriteFile(filepath.Join(t.dir.Path, marksFile), raw, 0o600) == nil
	}
}

// AddMarks puts the marks in a dump that has just been made.
func AddMarks(d *workdir.Dir) { copyMarks(d.Path, d.Dump.Files()) }

// resetMarks comes before a start. A process that is to be restored has its dump's, and a command none.
func (t *Tracker) resetMarks() {
	t.ownMarks, t.marked, t.marksDue = false, nil, time.Now().Add(marksEvery)
	if _ = os.Remove(filepath.Join(t.dir.Path, marksFile)); t.dir.Dump.Current() { // There may be none.
		copyMarks(t.dir.Dump.Files(), t.dir.Path)
	}
}

// copyMarks may fail, since without marks logs are only left whole.
func copyMarks(from, to string) {
	if raw, err := workdir.ReadAtMost(from, marksFile, maxMarksBytes); err == nil && len(raw) > 0 {
		_ = os.WriteFile(filepath.Join(to, marksFile), raw, 0o644)
	}
}
