//go:build linux

package cgroup

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestGuestsAreLimitedOnlyOnADiskThatTheOwnerReads(t *testing.T) {
	var d disks
	for _, step := range []struct {
		second, mebibytes int64
		want              string
	}{
		{1, 900, ""}, {2, 900, ""}, {3, 910, limited}, {4, 920, ""}, {8, 921, ""}, {9, 921, lifted}, {10, 921, ""},
	} {
		got := d.changes(time.Duration(step.second)*time.Second, map[string]int64{"8:0": step.mebibytes << 20, "8:16": 7})
		if got["8:0"] != step.want || got["8:16"] != "" {
			t.Errorf("second %d: got %v, want %q for 8:0 alone", step.second, got, step.want)
		}
	}
}

func TestReadsAreTakenFromEachDevicesOwnFigures(t *testing.T) {
	dir := t.TempDir()
	const stat = "7:0 259:0 rbytes=4096 wbytes=1 rios=1 wios=1\n8:0 \n8:16 rbytes=512 wbytes=0\n"
	if err := os.WriteFile(filepath.Join(dir, "io.stat"), []byte(stat), 0o600); err != nil {
		t.Fatal(err)
	}
	if got := bytesRead(dir); len(got) != 2 || got["259:0"] != 4096 || got["8:16"] != 512 {
		t.Errorf("got %v", got)
	}
}
