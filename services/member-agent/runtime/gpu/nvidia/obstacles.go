//go:build linux && (amd64 || arm64)

package nvidia

import (
	"errors"
	"strings"

	"github.com/prometheus/procfs"
)

// ownUVMBytes is well above the few megabytes of the uvm device that CUDA maps for itself.
const ownUVMBytes = 16 << 20

// Obstacle goes by what a process has mapped, since the driver cannot be asked without making the attempt.
func (*parker) Obstacle(pid int) error {
	process, _ := procfs.NewProc(pid)
	maps, _ := process.ProcMaps() // It has ended.
	return obstacleIn(maps)
}

// obstacleIn does not count NCCL's library, which PyTorch loads whether or not it is used.
func obstacleIn(maps []*procfs.ProcMap) error {
	for _, m := range maps {
		switch path := m.Pathname; {
		case strings.Contains(path, "/dev/shm/nccl-"):
			return errors.New("it uses NCCL, whose memory the driver cannot take off a card")
		case strings.Contains(path, "/dev/shm/cuda.shm."):
			return errors.New("it shares GPU memory between processes, which the driver cannot take off a card")
		case strings.HasSuffix(path, "/dev/nvidia-uvm") && m.EndAddr-m.StartAddr > ownUVMBytes:
			return errors.New("it has managed memory, which the driver cannot take off a card")
		}
	}
	return nil
}
