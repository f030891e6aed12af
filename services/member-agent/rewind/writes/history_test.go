//go:build linux

package writes

import (
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// play carries out lines such as "log a", "save b" and "wait", and returns the history.
func play(t *testing.T, script string) *History {
	dir := t.TempDir()
	var now atomic.Int64
	h := Watch(dir, func() time.Duration { return time.Duration(now.Load()) })
	for i, line := range strings.Split(script, "; ") {
		verb, name, _ := strings.Cut(line, " ")
		if now.Add(int64(time.Millisecond)); verb == "wait" {
			now.Add(int64(time.Minute))
			continue
		}
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|map[string]int{
			"log": os.O_APPEND, "save": os.O_TRUNC,
		}[verb], 0o644)
		if err == nil {
			_, err = f.WriteString(map[string]string{"log": "row\n", "save": strings.Repeat("x", i) + "\n"}[verb])
		}
		if err != nil || f.Close() != nil {
			t.Fatal(err)
		}
		h.watcher.catchUp()
	}
	h.Close()
	return h
}

func TestALogIsCutWhereTheLastFileWasFinished(t *testing.T) {
	for script, rows := range map[string]int64{
		"log a; wait; log a; wait; log a":                                                                    -1,
		"save b; log a; wait; log a":                                                                         -1,
		"log a; wait; log a; save b; wait; log a":                                                            2,
		"log a; wait; save b; log a; wait; wait; log a":                                                      2,
		"log a; save d/e/b; wait; log a; save d/e/b; wait; log a":                                            2,
		"log a; save b; wait; log a; save __pycache__/c.pyc; wait; log a":                                    1,
		"log a; save b; wait; log a; save b; wait; log a; log c; wait; log c":                                2,
		"log a; wait; log a; " + strings.Repeat("wait; ", 5) + "save b" + strings.Repeat("; wait; log a", 4): 2,
		"log a; wait; wait; wait; save b; log a; wait; log a":                                                2,
		"log a; wait; save b; log a; log a; log a; wait; log a":                                              4,
		strings.Repeat("log a; wait; ", 30) + "log a; save b; wait; log a":                                   31,
	} {
		h := play(t, script)
		size, known := h.SizeAt("a", h.LastFinished(func(string) bool { return true }))
		if !known || size != max(rows*int64(len("row\n")), -1) || !h.Appended("a") || h.Appended("b") {
			t.Errorf("%s: it is cut at %d bytes, not %d rows", script, size, rows)
		}
	}
}
