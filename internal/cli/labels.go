package cli

import (
	"bytes"
	"container/list"
	"errors"
	"regexp"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// barEvery is how often a progress bar that keeps redrawing its line gets a line of output.
	barEvery = 5 * time.Second
	// Past these, the oldest unfinished line is printed as it is.
	maxUnfinished      = 4096
	maxUnfinishedBytes = 16 << 20
)

// cursorMoves would take one subtask's output into another's lines. Colours are not among them.
var cursorMoves = regexp.MustCompile(`\x1b\[[0-9;?]*[A-HJKSTfhlsu]|\x08+`)

// Labeller prints the output of several subtasks or replicas in whole lines, each after its writer's label.
type Labeller struct {
	Printer
	unfinished map[writer]*list.Element
	// order holds the unfinished lines, oldest first.
	order list.List
	held  int
}

type writer struct {
	label  string
	stream pb.LogStream
}

type unfinishedLine struct {
	writer
	run  string
	text []byte
	// shownAt is when it was last printed as a progress bar, and shown what it said then.
	shownAt time.Time
	shown   []byte
}

// Labeller returns one that prints here.
func (p Printer) Labeller() *Labeller {
	return &Labeller{Printer: p, unfinished: map[writer]*list.Element{}}
}

// Print prints the lines that a piece finishes.
func (l *Labeller) Print(label string, p *pb.LogPiece) error {
	line := l.take(writer{label, p.GetStream()})
	var out []byte
	if line.run != p.GetRun() {
		out, line = line.appendRest(out), &unfinishedLine{writer: line.writer, run: p.GetRun()}
	}
	for part := range bytes.Lines(p.GetData()) {
		if line.text = append(line.text, part...); part[len(part)-1] == '\n' {
			out, line.text, line.shown = line.appendRest(out), nil, nil
		}
	}
	if at := p.GetAt().AsTime(); line.redrawn() && at.Sub(line.shownAt) >= barEvery {
		out, line.shownAt, line.shown = line.appendRest(out), at, lastDrawn(line.text)
	}
	if len(line.text) > 0 {
		l.unfinished[line.writer], l.held = l.order.PushBack(line), l.held+len(line.text)
	}
	return errors.Join(l.WriteLog(line.stream, out), l.flushTo(maxUnfinished))
}

// take removes a writer's unfinished line, which is empty if it has none.
func (l *Labeller) take(w writer) *unfinishedLine {
	if e := l.unfinished[w]; e != nil {
		line, _ := l.order.Remove(e).(*unfinishedLine)
		delete(l.unfinished, w)
		l.held -= len(line.text)
		return line
	}
	return &unfinishedLine{writer: w}
}

// Flush prints the lines that were never finished.
func (l *Labeller) Flush() error { return l.flushTo(0) }

func (l *Labeller) flushTo(most int) error {
	for l.order.Len() > most || l.held > maxUnfinishedBytes {
		line, _ := l.order.Front().Value.(*unfinishedLine)
		if err := l.WriteLog(line.stream, l.take(line.writer).appendRest(nil)); err != nil {
			return err
		}
	}
	return nil
}

// redrawn drops what a carriage return has overwritten, and reports whether there has been one.
// One at the very end may be the first half of a Windows line end, so it does not count yet.
func (u *unfinishedLine) redrawn() bool {
	at := bytes.LastIndexByte(bytes.TrimRight(u.text, "\r"), '\r')
	if at > 0 {
		u.text = bytes.Clone(u.text[at:])
	}
	return at >= 0
}

// appendRest appends the line as it stands, unless it is a bar that has been shown like that.
func (u *unfinishedLine) appendRest(out []byte) []byte {
	text := lastDrawn(u.text)
	if len(u.text) == 0 || u.shown != nil && bytes.Equal(text, u.shown) {
		return out
	}
	out = append(append(append(out, u.label...), "| "...), text...)
	if bytes.HasSuffix(u.text, []byte("\r\n")) {
		out = append(out, '\r')
	}
	return append(out, '\n')
}

// lastDrawn is a line as its last carriage return left it, without its end.
func lastDrawn(line []byte) []byte {
	if bytes.ContainsAny(line, "\x1b\b") {
		line = cursorMoves.ReplaceAll(line, nil)
	}
	line = bytes.TrimRight(line, "\r\n")
	return line[bytes.LastIndexByte(line, '\r')+1:]
}

// WriteLog keeps a guest's stdout and stderr apart.
func (p Printer) WriteLog(stream pb.LogStream, data []byte) error {
	w := p.Stderr
	if stream == pb.LogStream_LOG_STREAM_STDOUT {
		w = p.Stdout
	}
	_, err := w.Write(data)
	return err
}
