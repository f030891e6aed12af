package shipping

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/units"
)

// Bar rewrites one line of a terminal, and is silent anywhere else.
type Bar struct {
	out   io.Writer
	drawn bool
	// The rate is taken since the bar began to show reading or sending.
	sending  bool
	since    time.Time
	doneThen uint64
}

// NewBar returns one on stderr.
func NewBar(p cli.Printer) *Bar {
	if f, ok := p.Stderr.(*os.File); ok && !p.Quiet && term.IsTerminal(int(f.Fd())) {
		return &Bar{out: f}
	}
	return &Bar{out: io.Discard}
}

const clearLine = "\r\x1b[K"

// Draw is a ShipOptions.Progress. A total that is less than done is not known.
func (b *Bar) Draw(sending bool, done, total uint64) {
	if done == 0 && total == 0 {
		return
	}
	if !b.drawn || sending != b.sending || done < b.doneThen {
		b.drawn, b.sending, b.since, b.doneThen = true, sending, time.Now(), done
	}
	text := map[bool]string{false: "reading ", true: "sending "}[sending] + units.Size(done)
	if done <= total {
		text += fmt.Sprintf(" of %s (%s)", units.Size(total), cli.Percent(float64(done)/float64(total)))
	}
	if done > b.doneThen {
		text += fmt.Sprintf(" at %s/s", units.Size(uint64(float64(done-b.doneThen)/time.Since(b.since).Seconds())))
	}
	_, _ = io.WriteString(b.out, clearLine+text) // It is only for show.
}

// Clear leaves the line free for what follows.
func (b *Bar) Clear() {
	if b.drawn {
		_, _ = io.WriteString(b.out, clearLine) // The same.
	}
}
