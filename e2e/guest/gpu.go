//go:build linux

package main

import (
	"cmp"
	"flag"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/gputest"
)

var (
	gpuDir  = flag.String("gpu-dir", "", "look for stand-in cards under this directory")
	gpuMiB  = flag.Int("gpu", 0, "MiB to hold on each card of CUDA_VISIBLE_DEVICES")
	gpuCard = flag.String("gpu-card", "", "use the cards with these UUIDs instead")
	gpuIdle = flag.Bool("gpu-idle", false, "hold the cards without keeping them busy")
	gpuNCCL = flag.Bool("gpu-nccl", false, "map shared memory as NCCL does")

	cards *gputest.Context
)

func takeCards() (err error) {
	if *gpuMiB > 0 {
		uuids := strings.Split(cmp.Or(*gpuCard, os.Getenv("CUDA_VISIBLE_DEVICES")), ",")
		cards, err = gputest.Join(*gpuDir, uuids, *gpuMiB, !*gpuIdle)
	}
	if err == nil && *gpuNCCL {
		err = mapAsNCCL()
	}
	return err
}

func mapAsNCCL() error {
	f, err := os.CreateTemp("/dev/shm", "nccl-")
	if err != nil {
		return err
	}
	_, err = syscall.Mmap(int(f.Fd()), 0, 1, syscall.PROT_READ, syscall.MAP_SHARED)
	return cmp.Or(err, os.Remove(f.Name()), f.Close())
}

// awaitCards blocks while the process is locked or parked, as any CUDA call would.
func awaitCards() {
	for cards != nil && cards.Blocked() {
		time.Sleep(2 * time.Millisecond)
	}
}
