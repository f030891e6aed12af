//go:build linux && (amd64 || arm64)

package nvidia

import (
	"errors"
	"fmt"
	"structs"
)

// cudaCode is CUresult.
type cudaCode int32

var cudaWords = map[cudaCode]string{
	1:   "invalid value",
	2:   "out of memory",
	3:   "not initialised",
	34:  "the library is only a stub",
	100: "no device",
	304: "a system call failed",
	401: "the process is in the wrong state",
	600: "not ready in time",
	800: "not permitted",
	801: "not supported",
	802: "the system is not ready, as when its fabric manager is not running",
	803: "CUDA and the kernel's module differ in version, as they do between an upgrade and a reboot",
}

func (c cudaCode) Error() string {
	if words := cudaWords[c]; words != "" {
		return fmt.Sprintf("%s (CUDA error %d)", words, int32(c))
	}
	return fmt.Sprint("CUDA error ", int32(c))
}

func (c cudaCode) err() error {
	if c == 0 {
		return nil
	}
	return c
}

// The values of CUprocessState.
const (
	cudaRunning = iota
	cudaLocked
	cudaCheckpointed
	cudaFailed
)

// arguments stands for the four calls' structures, which all have 64 bytes.
// Only Lock's begins with a timeout, and Restore has its own; the rest must be zero.
type arguments struct {
	_                structs.HostLayout
	timeoutMillis, _ uint32
	_                [7]uint64
}

// restoreArguments has its swaps from driver 580. Before that it must be zero like the others.
type restoreArguments struct {
	_        structs.HostLayout
	swaps    *swap
	count, _ uint32
	_        [6]uint64
}

// swap is CUcheckpointGpuPair: the UUID before, and the one after.
type swap [2][16]byte

type step func(pid int32, args *arguments) cudaCode

type cuda struct {
	init                     func(flags uint32) cudaCode
	state                    func(pid int32, state *int32) cudaCode
	lock, checkpoint, unlock step
	restore                  func(pid int32, args *restoreArguments) cudaCode
}

// loadCUDA leaves init set for a driver that lacks only the checkpoint calls.
func loadCUDA(path string) (c cuda, err error) {
	lib, err := load(path)
	if err != nil {
		return c, fmt.Errorf("loading CUDA: %w", err)
	}
	complete := lib.bind(&c.init, "cuInit") &&
		lib.bind(&c.state, "cuCheckpointProcessGetState") &&
		lib.bind(&c.lock, "cuCheckpointProcessLock") &&
		lib.bind(&c.checkpoint, "cuCheckpointProcessCheckpoint") &&
		lib.bind(&c.restore, "cuCheckpointProcessRestore") &&
		lib.bind(&c.unlock, "cuCheckpointProcessUnlock")
	if !complete {
		return c, errors.New("the NVIDIA driver has no checkpoint calls, which came with version 570")
	}
	return c, nil
}
