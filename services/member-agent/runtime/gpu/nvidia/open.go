//go:build linux && (amd64 || arm64)

package nvidia

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const nvmlName, cudaName = "libnvidia-ml.so.1", "libcuda.so.1"

type driver struct {
	*monitor
	*parker
}

// CanPark refuses where the cards' memory is the host's, since the owner would gain none of it.
func (d driver) CanPark() error {
	if slices.ContainsFunc(d.all(), func(c *card) bool { return c.Unified }) {
		return errors.New("its GPU shares the host's memory, so parking would free none")
	}
	return d.parker.CanPark()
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
		m := &monitor{lib: lib}
		if err := m.discover(); err != nil || len(m.all()) == 0 {
			return nil, err
		}
		return driver{m, newParker(cudaPath)}, nil
	})
	if err != nil && !errors.Is(err, errNoDriver) {
		return nil, fmt.Errorf("opening NVIDIA's driver: %w", err)
	}
	return d, nil
}
