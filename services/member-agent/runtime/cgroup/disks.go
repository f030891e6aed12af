//go:build linux

package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/units"
)

// Priorities and weights for I/O do nothing unless a disk has the scheduler BFQ or a cost model, and choosing those is
// for the machine's admin. A limit works on any disk, so guests get one on each that the owner is reading. The owner's
// writes do not count, as they cannot be told from those of a journal that guests keep busy.
const (
	ownerReadsFrom = 1 * units.MiB
	yieldFor       = 5 * time.Second
	limited        = "rbps=8388608 wbps=8388608 riops=200 wiops=200"
	lifted         = "rbps=max wbps=max riops=max wiops=max"
)

// disks follows the owner's reads. Its keys are devices' numbers.
type disks struct {
	at           time.Duration
	read         map[string]int64
	limitedUntil map[string]time.Duration
}

// LimitsDisks reports whether YieldDisks has any effect. systemd does not delegate the controller io to users.
func (s *Scopes) LimitsDisks() bool {
	_, err := os.Stat(filepath.Join(s.guests, "io.max"))
	return err == nil && write(s.guests, "cgroup.subtree_control", "+io") == nil
}

// YieldDisks sets and lifts the limits. It is to be called about once a second.
func (s *Scopes) YieldDisks(now time.Duration) {
	read := bytesRead(root)
	for _, ours := range []string{s.guests, s.own} {
		for device, bytes := range bytesRead(ours) {
			read[device] -= bytes
		}
	}
	for device, limit := range s.disks.changes(now, read) {
		_ = write(s.runs(), "io.max", fmt.Sprint(device, " ", limit)) // The disk has gone, or there is no controller.
	}
}

// changes takes all that the owner has read so far, and returns the limits that are to be written.
func (d *disks) changes(now time.Duration, read map[string]int64) map[string]string {
	changes := map[string]string{}
	if d.limitedUntil == nil {
		d.limitedUntil = map[string]time.Duration{}
	}
	for device, bytes := range read {
		if before, known := d.read[device]; known && float64(bytes-before) >= ownerReadsFrom*(now-d.at).Seconds() {
			if d.limitedUntil[device] == 0 {
				changes[device] = limited
			}
			d.limitedUntil[device] = now + yieldFor
		}
	}
	for device, until := range d.limitedUntil {
		if now >= until {
			changes[device] = lifted
			delete(d.limitedUntil, device)
		}
	}
	d.at, d.read = now, read
	return changes
}

func bytesRead(dir string) map[string]int64 {
	bytes := map[string]int64{}
	for line := range strings.Lines(read(dir, "io.stat")) {
		// A device with no figures has no line end either, so the one that counts is the last before them.
		before, after, found := strings.Cut(line, " rbytes=")
		if number, _, _ := strings.Cut(after, " "); found {
			bytes[before[strings.LastIndex(before, " ")+1:]], _ = strconv.ParseInt(number, 10, 64) // The kernel wrote it.
		}
	}
	return bytes
}
