package viewer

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

	"github.com/sublet/sublet/internal/core/fleet"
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

// tail is the last lines of some work's output, or the last up to some line.
type tail struct {
	upTo    int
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
	if i := slices.IndexFunc(t.lines,
		func(l *rawLine) bool { return !l.whole && l.run == piece.GetRun() && l.Stream == stream }); i >= 0 {
		open = t.lines[i]
	}
	for text := range bytes.Lines(piece.GetData()) {
		if open == nil || open.whole {
			if t.count++; t.upTo > 0 && t.count > t.upTo {
				return nil
			}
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

// passed reports that there are lines after those wanted. Only a reader changes that.
func (t *tail) passed() bool { return t.upTo > 0 && t.count > t.upTo }

func (t *tail) read(ctx context.Context) (none struct{}, err error) {
	t.reading.Lock()
	defer t.reading.Unlock()
	for began, more := time.Now(), true; more && !t.passed() && time.Since(began) < readFor; {
		more, err = t.next(ctx)
		t.mu.Lock()
		t.behind = more && !t.passed() && (t.behind || time.Since(began) > FrameEvery)
		t.mu.Unlock()
	}
	return none, err
}

// LogPart is what a page shows of some output.
type LogPart struct {
	Lines []line
	// Note says if they are not up to date.
	Note        string
	First, Last int
	// Earlier and Later are where the parts beside this one end, or 0 if there is none.
	Earlier, Later int
}

// LogOf returns some work's output up to a line, or with 0 up to its end.
func (v *Viewer) LogOf(ctx context.Context, work *pb.WorkDetail, index *uint32, upTo int) (part LogPart) {
	key := fmt.Sprint("log ", work.GetKeyspace(), " ", work.GetName(), " ", work.GetProgram().GetSerial(), " ", upTo)
	if index != nil {
		key += fmt.Sprint(" ", *index)
	}
	v.mu.Lock()
	t, known := v.tails.Get(key)
	if !known {
		t = &tail{upTo: upTo}
		t.next = v.LogPages(work, index, t.take)
		v.tails.Add(key, t)
	}
	v.mu.Unlock()
	_, err := AskBriefly(ctx, v, key, t.read)

	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range t.lines {
		part.Lines = append(part.Lines, l.shown())
	}
	if len(t.lines) > 0 {
		part.First, part.Last = t.lines[0].ID, t.lines[len(t.lines)-1].ID
		part.Earlier = part.First - 1
	}
	if t.passed() {
		part.Later = upTo + tailLines
	}
	switch {
	case t.behind:
		part.Note = "Still reading; these are not its last lines."
	case err != nil && (len(t.lines) == 0 || !errors.Is(err, errSlow)):
		part.Note = Pending(err, "its output")
	}
	return part
}
