package cli

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/term"

	"github.com/sublet/sublet/internal/units"
)

// progressBar rewrites one line of a terminal, and is silent anywhere else.
type progressBar struct {
	out   io.Writer
	drawn bool
}

func (p printer) progressBar() *progressBar {
	if f, ok := p.stderr.(*os.File); ok && !p.quiet && term.IsTerminal(int(f.Fd())) {
		return &progressBar{out: f}
	}
	return &progressBar{out: io.Discard}
}

const clearLine = "\r\x1b[K"

func (b *progressBar) shipping(sending bool, done, total uint64) {
	what := map[bool]string{false: "reading", true: "sending"}[sending]
	_, _ = fmt.Fprintf(b.out, "%s%s %s of %s (%s)", clearLine, what, units.Size(done), units.Size(total), percent(float64(done)/float64(max(total, 1)))) // It is only for show.
	b.drawn = true
}

func (b *progressBar) clear() {
	if b.drawn {
		_, _ = io.WriteString(b.out, clearLine) // The same.
	}
}
