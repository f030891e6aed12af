//go:build linux

package input

import (
	"errors"
	"io"
	"os"
	"testing"
)

func TestAPipeIsLookedIntoWithoutBeingEmptied(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	source, idle := Piped(r)
	if _, err := w.WriteString("list\n"); errors.Join(err, w.Close()) != nil || !idle {
		t.Fatalf("an idle pipe is passed on: %v; writing gave %v", idle, err)
	}
	head := make([]byte, 10)
	n, errPeek := source.Peek(head)
	rest, errRead := io.ReadAll(r)
	if string(head[:n]) != "list\n" || string(rest) != "list\n" {
		t.Errorf("peeking gave %q (%v), and left %q (%v)", head[:n], errPeek, rest, errRead)
	}
	if _, passed := Piped(r); passed {
		t.Error("a pipe that has ended is passed on")
	}
}
