//go:build linux && (amd64 || arm64)

package nvidia

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
)

func TestWhatCannotBeParkedIsToldFromItsMappings(t *testing.T) {
	for _, c := range []struct {
		path string
		mib  uintptr
		want string
	}{
		{"/opt/torch/lib/libnccl.so.2", 200, "<nil>"},
		{"/dev/nvidia-uvm", 2, "<nil>"},
		{"/dev/nvidia-uvm", 64, "managed memory"},
		{"/dev/shm/nccl-Ab12Cd (deleted)", 4, "NCCL"},
		{"/dev/shm/cuda.shm.3e8.1f2.1", 2, "between processes"},
	} {
		got := fmt.Sprint(obstacleIn([]*procfs.ProcMap{{Pathname: c.path, EndAddr: c.mib << 20}}))
		if !strings.Contains(got, c.want) {
			t.Errorf("%d MiB of %s: %s", c.mib, c.path, got)
		}
	}
}
