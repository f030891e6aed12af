//go:build linux && (amd64 || arm64)

package nvidia

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"math"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

type parker struct {
	lib     cuda
	errLoad error
	lanes   lanes[int]

	once     sync.Once
	prepared chan struct{}
	errInit  error
}

func newParker(path string) *parker {
	p := &parker{prepared: make(chan struct{})}
	p.lib, p.errLoad = loadCUDA(path)
	return p
}

func (p *parker) CanPark() error {
	select {
	case <-p.prepared:
		return cmp.Or(p.errLoad, p.errInit)
	default:
		return p.errLoad
	}
}

// Prepare also loads the uvm module and makes its nodes, which takes a setuid helper that no confined guest can run.
func (p *parker) Prepare(ctx context.Context) error {
	if p.lib.init == nil {
		return p.errLoad
	}
	p.once.Do(func() {
		go func() {
			defer close(p.prepared)
			// An owner's shell may set this, and CUDA would then hide from us the cards that it leaves out.
			_ = os.Unsetenv("CUDA_VISIBLE_DEVICES") // It fails only for a malformed name.
			if err := p.lib.init(0).err(); err != nil {
				p.errInit = fmt.Errorf("initialising CUDA: %w", err)
			}
		}()
	})
	select {
	case <-p.prepared:
		return p.CanPark()
	case <-ctx.Done():
		return fmt.Errorf("initialising CUDA: %w", ctx.Err())
	}
}

// State shares the process's lane, so it also tells what became of a call that was abandoned.
func (p *parker) State(ctx context.Context, pid int) (gpu.State, error) {
	state := new(int32)
	if err := p.call(ctx, "asking after", pid, func() cudaCode { return p.lib.state(int32(pid), state) }); err != nil {
		return 0, err
	}
	switch *state {
	case cudaRunning:
		return gpu.Running, nil
	case cudaLocked:
		return gpu.Locked, nil
	case cudaCheckpointed:
		return gpu.Parked, nil
	case cudaFailed:
		return 0, fmt.Errorf("a checkpoint or restore has left process %d beyond repair", pid)
	}
	return 0, fmt.Errorf("process %d is in CUDA state %d", pid, *state)
}

func (p *parker) Lock(ctx context.Context, pid int) error {
	return p.call(ctx, "locking", pid, func() cudaCode {
		// With this the driver gives up too, rather than lock the process once nobody is waiting.
		var args arguments
		if deadline, ok := ctx.Deadline(); ok {
			args.timeoutMillis = uint32(min(max(time.Until(deadline).Milliseconds(), 1), math.MaxInt32))
		}
		return p.lib.lock(int32(pid), &args)
	})
}

func (p *parker) Checkpoint(ctx context.Context, pid int) error {
	return p.call(ctx, "checkpointing", pid, func() cudaCode { return p.lib.checkpoint(int32(pid), &arguments{}) })
}

// Restore must wait until the memory is known to fit.
// Driver 580 is reported to refuse every later attempt after one that ran out.
func (p *parker) Restore(ctx context.Context, pid int, swaps ...gpu.Swap) error {
	pairs := make([]swap, len(swaps))
	for i, s := range swaps {
		for side, uuid := range []string{s.Before, s.After} {
			raw, err := hex.DecodeString(strings.ReplaceAll(strings.TrimPrefix(uuid, "GPU-"), "-", ""))
			if err != nil || len(raw) != len(pairs[i][side]) {
				return fmt.Errorf("%.60q is no card's UUID", uuid)
			}
			copy(pairs[i][side][:], raw)
		}
	}
	return p.call(ctx, "restoring", pid, func() cudaCode {
		args := &restoreArguments{count: uint32(len(pairs))}
		if len(pairs) > 0 {
			var pinned runtime.Pinner
			defer pinned.Unpin()
			pinned.Pin(&pairs[0])
			args.swaps = &pairs[0]
		}
		return p.lib.restore(int32(pid), args)
	})
}

func (p *parker) Unlock(ctx context.Context, pid int) error {
	return p.call(ctx, "unlocking", pid, func() cudaCode { return p.lib.unlock(int32(pid), &arguments{}) })
}

func (p *parker) call(ctx context.Context, doing string, pid int, call func() cudaCode) error {
	err := p.Prepare(ctx)
	if err == nil {
		_, err = inLane(ctx, &p.lanes, pid, func() (struct{}, error) { return struct{}{}, call().err() })
	}
	if err != nil {
		return fmt.Errorf("%s process %d: %w", doing, pid, err)
	}
	return nil
}
