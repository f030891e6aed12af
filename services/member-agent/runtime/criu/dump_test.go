//go:build linux

package criu

import (
	"errors"
	"os"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

func TestSandboxWhoseIDHasChangedHandsIsLeftAloneAndNotKeptOpen(t *testing.T) {
	open := func() int {
		fds, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(fds)
	}
	before := open()
	err := dumpInto(nil, &pb.Run{SandboxPid: int32(os.Getpid()), Tag: uint64(proc.NewSupervisorTag().NewRun())})
	if after := open(); !errors.Is(err, errEnded) || after != before {
		t.Errorf("got %v, with %d descriptors open and %d before", err, after, before)
	}
}
