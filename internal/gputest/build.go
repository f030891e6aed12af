//go:build linux

package gputest

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
)

//go:embed standin
var sources embed.FS

// libraries holds each library's content by its name.
type libraries map[string][]byte

var (
	current = sync.OnceValues(func() (libraries, error) { return build("-UOLD") })
	old     = sync.OnceValues(func() (libraries, error) { return build("-DOLD") })
	wide    = sync.OnceValues(func() (libraries, error) { return build("-DWIDE") })
)

func build(variant string) (built libraries, err error) {
	dir, err := os.MkdirTemp("", "sublet-gcc-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.CopyFS(dir, sources); err != nil {
		return nil, err
	}
	built = libraries{}
	for name, source := range map[string]string{"libnvidia-ml.so.1": "standin/nvml.c", "libcuda.so.1": "standin/cuda.c"} {
		gcc := exec.CommandContext(context.Background(), "gcc", "-shared", "-fPIC", variant, "-o", name, source, "-ldl")
		gcc.Dir = dir
		if output, err := gcc.CombinedOutput(); err != nil {
			return nil, fmt.Errorf("compiling %s: %w\n%s", source, err, output)
		}
		if built[name], err = os.ReadFile(filepath.Join(dir, name)); err != nil {
			return nil, err
		}
	}
	return built, nil
}
