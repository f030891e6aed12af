//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// setupHome names the HOME that lies beside the directory in which a setup runs.
const setupHome = "home"

// downloads are where tools keep what they fetch, by the variable that moves each. What is there is named by its content
// or version, so all of a user's setups can share it.
var downloads = map[string]string{
	"PIP_CACHE_DIR": ".cache/pip", "UV_CACHE_DIR": ".cache/uv", "npm_config_cache": ".npm",
	"HF_HOME": ".cache/huggingface", "TORCH_HOME": ".cache/torch",
}

// withSetupHome returns the tenant of a command in dir with the HOME of its setup, if it has one.
func (w *worker) withSetupHome(ctx context.Context, t tenant, v view, kind pb.RunKind, dir string) (tenant, error) {
	beside := filepath.Dir(dir)
	switch {
	case len(v.spec.GetSetup()) == 0:
		return t, nil
	case kind == pb.RunKind_RUN_KIND_SETUP:
	case v.facts.Subtask:
		made, err := w.agent.files.Setup(ctx, v.job())
		if made == nil {
			return t, err
		}
		beside = made.Dir
	case v.record.GetSetupHome() == "":
		return t, nil
	}
	t.home, t.userHome = filepath.Join(beside, setupHome), t.home
	if err := errors.Join(os.MkdirAll(t.home, 0o700), t.takeOver(t.home)); err != nil {
		return t, fmt.Errorf("could not be given a HOME: %w", err)
	}
	return t, nil
}
