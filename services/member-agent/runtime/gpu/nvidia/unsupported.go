//go:build !linux || !(amd64 || arm64)

package nvidia

import (
	"context"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

// Open finds no cards on this platform.
func Open(context.Context) (gpu.Driver, error) { return nil, nil }
