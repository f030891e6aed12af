//go:build linux && (amd64 || arm64)

package nvidia

import (
	"context"
	"errors"
	"fmt"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const nvmlName, cudaName = "libnvidia-ml.so.1", "libcuda.so.1"

type driver struct {
	*monitor
	*parker
}

var opening lanes[string]

// Open finds the cards. With no driver or no card it returns nil, and no error.
func Open(ctx context.Context) (gpu.Driver, error) { return open(ctx, nvmlName, cudaName) }

func open(ctx context.Context, nvmlPath, cudaPath string) (gpu.Driver, error) {
	d, err := inLane(ctx, &opening, nvmlPath, func() (gpu.Driver, error) {
		lib, err := loadNVML(nvmlPath)
		if err != nil {
			return nil, err
		}
		m, err := newMonitor(lib)
		if err != nil || len(m.cards) == 0 {
			return nil, err
		}
		return driver{m, newParker(cudaPath)}, nil
	})
	if err != nil && !errors.Is(err, errNoDriver) {
		return nil, fmt.Errorf("opening NVIDIA's driver: %w", err)
	}
	return d, nil
}
