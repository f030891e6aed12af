//go:build linux

package runtime

import (
	"maps"
	"os"
	"path/filepath"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// passedOn are the only variables of the agent's own that a guest sees.
var passedOn = []string{"PATH", "LANG", "TZ", "USER"}

// threadVariables tell numerical libraries how many threads to start. Left unset, each starts one for every core.
var threadVariables = []string{
	"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS",
	"NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "JULIA_NUM_THREADS",
}

// downloads are where tools keep what they fetch, by the variable that moves each. What is there is named by its
// content or version, so all of a user's setups can share it.
var downloads = map[string]string{
	"PIP_CACHE_DIR": ".cache/pip", "UV_CACHE_DIR": ".cache/uv", "npm_config_cache": ".npm",
	"HF_HOME": ".cache/huggingface", "TORCH_HOME": ".cache/torch",
}

const defaultPath = "/usr/local/bin:/usr/bin:/bin"

func environment(
	u user, spec *pb.Spec, work, tmp string, vars map[string]string, secrets map[string][]byte,
) map[string]string {
	// Writing to a pipe, Python would hold back its output for hours, and lose it when it is stopped.
	env := map[string]string{"PATH": defaultPath, "HOME": u.home, "PWD": work, "PYTHONUNBUFFERED": "1"}
	for _, name := range passedOn {
		if value := os.Getenv(name); value != "" {
			env[name] = value
		}
	}
	// Root's unit keeps from its own PATH the directories that others can write to.
	if path := os.Getenv(home.GuestPathEnv); path != "" {
		env["PATH"] = path
	}
	if u.login != "" {
		env["USER"] = u.login
	}
	if u.confinement != nil {
		if env["USER"] = u.name; !u.confinement.GetNamespaces() {
			env["TMPDIR"] = tmp
		}
	}
	for name, dir := range downloads {
		if u.userHome != "" {
			env[name] = filepath.Join(u.userHome, dir)
		}
	}
	// Several libraries prefer their own variable to OpenMP's, and would overrule a user who has set only that.
	if _, chosen := spec.GetEnv()[threadVariables[0]]; !chosen && fleet.NamesCores(spec) {
		for _, name := range threadVariables {
			env[name] = vars["SUBLET_SLOTS"]
		}
	}
	for name, value := range spec.GetEnv() {
		env[name] = definition.Expand(value, vars)
	}
	for name, value := range secrets {
		env[definition.SecretVariable(name)] = string(value)
	}
	maps.Copy(env, vars)
	return env
}
