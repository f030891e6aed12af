package shipping

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/term"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/units"
)

// Bar rewrites one line of a terminal, and is silent anywhere else.
type Bar struct {
	out   io.Writer
	drawn bool
}

// NewBar returns one on stderr.
func NewBar(p cli.Printer) *Bar {
	if f, ok := p.Stderr.(*os.File); ok && !p.Quiet && term.IsTerminal(int(f.Fd())) {
		return &Bar{out: f}
	}
	return &Bar{out: io.Discard}
}

const clearLine = "\r\x1b[K"

// Draw is a ShipOptions.Progress.
func (b *Bar) Draw(sending bool, done, total uint64) {
	what := map[bool]string{false: "reading", true: "sending"}[sending]
	_, _ = fmt.Fprintf(b.out, "%s%s %s of %s (%s)", clearLine, what, units.Size(done), units.Size(total), cli.Percent(float64(done)/float64(max(total, 1)))) // It is only for show.
	b.drawn = true
}

// Clear leaves the line free for what follows.
func (b *Bar) Clear() {
	if b.drawn {
		_, _ = io.WriteString(b.out, clearLine) // The same.
	}
}
