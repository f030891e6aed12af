//go:build linux

package owner

import (
	"context"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// desktopEvery is longer than the other sources' turn, since it takes two processes.
const desktopEvery = 5 * time.Second

// keyboard knows when someone last typed or pointed, as far as an account with no privilege can.
type keyboard struct {
	interruptsFile string
	// used is on the wall clock, so that sleep counts as idleness.
	used atomic.Int64

	mu           sync.Mutex
	terminals    terminals
	interrupts   uint64
	askedDesktop time.Time
}

func newKeyboard(dev, interruptsFile string) *keyboard {
	return &keyboard{interruptsFile: interruptsFile, terminals: terminals{dev: dev}}
}

func (k *keyboard) lastUsed() time.Time { return time.Unix(0, k.used.Load()) }

func (k *keyboard) look(ctx context.Context, now time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	// A clock that is set back must not leave the last use in the future.
	note := func(t time.Time) {
		if !t.IsZero() {
			k.used.Store(min(max(k.used.Load(), t.UnixNano()), now.UnixNano()))
		}
	}
	note(k.lastUsed())
	note(k.terminals.read())
	count := inputInterrupts(k.interruptsFile)
	if k.interrupts != 0 && count > k.interrupts {
		note(now)
	}
	k.interrupts = count
	if now.Sub(k.askedDesktop).Abs() >= desktopEvery {
		k.askedDesktop = now
		note(desktopUsed(ctx, now))
	}
}

// rest forgets the count of interrupts, which would say nothing of when they came.
func (k *keyboard) rest() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.interrupts = 0
}

// inputInterrupts counts those of the PS/2 controller. USB's are shared with disks and the like, and so tell nothing.
func inputInterrupts(file string) (count uint64) {
	text, _ := os.ReadFile(file) // Some containers hide it.
	for line := range strings.Lines(string(text)) {
		if !strings.Contains(line, "i8042") {
			continue
		}
		for _, field := range strings.Fields(line)[1:] {
			n, err := strconv.ParseUint(field, 10, 64)
			if err != nil {
				break
			}
			count += n
		}
	}
	return count
}
