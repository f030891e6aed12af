//go:build linux

package proc

import (
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// trimAfter is longer than the pauses of someone who is typing one command after another.
const trimAfter = 10 * time.Second

// Trimmer gives memory back to the machine's owner once no guest has come or gone for a while. That halves what an
// idle member holds.
type Trimmer struct{ timer *time.Timer }

// NewTrimmer starts its first wait.
func NewTrimmer() *Trimmer { return &Trimmer{time.AfterFunc(trimAfter, trim)} }

// Postpone says that the process is at work.
func (t *Trimmer) Postpone() { t.timer.Reset(trimAfter) }

// Stop calls off a trim that is waiting.
func (t *Trimmer) Stop() { t.timer.Stop() }

// trim frees the heap's spare pages, and lets go of the program's own. Starting maps half of those, for services that
// this process will never run. They stay in the page cache, so one that is needed again costs a minor fault.
func trim() {
	program, errProgram := os.Readlink("/proc/self/exe")
	smaps, errMaps := os.ReadFile("/proc/self/smaps")
	if errProgram != nil || errMaps != nil {
		return
	}
	spans := unchanged(string(smaps), program)
	debug.FreeOSMemory()
	for _, span := range spans {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, span[0], span[1]-span[0], unix.MADV_DONTNEED) // It only saves memory.
	}
}

// unchanged lists the mappings that hold nothing but a file's bytes, and never will.
// One that is read-only now may hold the loader's relocations.
func unchanged(smaps, file string) (spans [][2]uintptr) {
	var span [2]uintptr
	clean := false
	for line := range strings.Lines(smaps) {
		switch words := strings.Fields(line); {
		case len(words) < 2:
		case !strings.HasSuffix(words[0], ":"):
			_, err := fmt.Sscanf(words[0], "%x-%x", &span[0], &span[1])
			clean = err == nil && !strings.Contains(words[1], "w") && strings.HasSuffix(line, " "+file+"\n")
		case words[0] == "Anonymous:" || words[0] == "Swap:":
			clean = clean && words[1] == "0"
		case words[0] == "VmFlags:" && clean:
			spans = append(spans, span)
		}
	}
	return spans
}
