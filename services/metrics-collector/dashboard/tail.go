package dashboard

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/sublet/sublet/internal/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	tailLines, lineBytes = 300, 2000
	// readFor ends a round of reading, so that a log that nobody looks at any more is not read to its end.
	readFor = 5 * time.Second
)

// line is one of a log, as a page shows it.
type line struct {
	ID           int
	Index        uint32
	Stream, Text string
}

type rawLine struct {
	line
	run   string
	bytes []byte
	// whole is set by a newline, and returned by a carriage return, after which a progress bar draws itself again.
	whole, returned bool
}

// tail is the last lines of some work's output.
type tail struct {
	reading sync.Mutex
	next    func(context.Context) (more bool, err error)

	mu     sync.Mutex
	lines  []*rawLine
	count  int
	behind bool
}

func (t *tail) take(piece *pb.LogPiece) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	stream := fleet.Word(piece.GetStream())
	var open *rawLine
	if i := slices.IndexFunc(t.lines, func(l *rawLine) bool { return !l.whole && l.run == piece.GetRun() && l.Stream == stream }); i >= 0 {
		open = t.lines[i]
	}
	for text := range bytes.Lines(piece.GetData()) {
		if open == nil || open.whole {
			t.count++
			open = &rawLine{line: line{ID: t.count, Index: piece.GetIndex(), Stream: stream}, run: piece.GetRun()}
			t.lines = append(t.lines[max(len(t.lines)-tailLines+1, 0):], open)
		}
		open.add(text)
	}
	return nil
}

func (l *rawLine) add(text []byte) {
	text, l.whole = bytes.CutSuffix(text, []byte("\n"))
	for i, part := range bytes.Split(text, []byte("\r")) {
		if l.returned = l.returned || i > 0; l.returned && len(part) > 0 {
			l.bytes, l.returned = l.bytes[:0], false
		}
		l.bytes = append(l.bytes, part[:min(len(part), lineBytes-len(l.bytes))]...)
	}
}

var escapes = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]`) })

func (l *rawLine) shown() line {
	shown := l.line
	shown.Text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\t' {
			return -1
		}
		return r
	}, strings.ToValidUTF8(string(escapes().ReplaceAll(l.bytes, nil)), "�"))
	if len(l.bytes) == lineBytes {
		shown.Text += "…"
	}
	return shown
}

func (t *tail) read(ctx context.Context) (none struct{}, err error) {
	t.reading.Lock()
	defer t.reading.Unlock()
	for began, more := time.Now(), true; more && time.Since(began) < readFor; {
		more, err = t.next(ctx)
		t.mu.Lock()
		t.behind = more && (t.behind || time.Since(began) > frameEvery)
		t.mu.Unlock()
	}
	return none, err
}

// logOf returns the end of some work's output, and a note if that is not up to date.
func (v *viewer) logOf(ctx context.Context, work *pb.WorkDetail, index *uint32) (lines []line, note string) {
	key := fmt.Sprint("log ", work.GetKeyspace(), " ", work.GetName(), " ", work.GetProgram().GetSerial())
	if index != nil {
		key += fmt.Sprint(" ", *index)
	}
	v.mu.Lock()
	t, known := v.tails.Get(key)
	if !known {
		t = &tail{}
		t.next = v.LogPages(work, index, t.take)
		v.tails.Add(key, t)
	}
	v.mu.Unlock()
	_, err := glance(ctx, v, key, t.read)

	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range t.lines {
		lines = append(lines, l.shown())
	}
	switch {
	case t.behind:
		note = "Still reading; these are not its last lines."
	case err != nil && (len(lines) == 0 || !errors.Is(err, errSlow)):
		note = excuse(err, "its output")
	}
	return lines, note
}
