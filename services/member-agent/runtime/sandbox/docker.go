//go:build linux

package sandbox

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

//go:embed docker.sh
var dockerScript string

// wrapDocker puts a script ahead of the docker on a launch's PATH, if there is one. Root must still be writable.
func wrapDocker(l *pb.Launch) error {
	const bin = Root + "/bin"
	docker := proc.OnPath(l, "docker")
	if docker == "" || l.GetView() == nil {
		return nil
	}
	script := "#!/bin/sh\n"
	for name, value := range map[string]string{
		"docker": docker, "seen_work": l.GetView().GetWorkdir(), "real_work": l.GetPath(),
		"seen_home": HomePath, "real_home": l.GetView().GetHome(),
		"seen_user": UserHomePath, "real_user": l.GetView().GetUserHome(),
	} {
		script += fmt.Sprintf("%s='%s'\n", name, strings.ReplaceAll(value, "'", `'\''`))
	}
	i := slices.IndexFunc(l.GetEnv(), func(pair string) bool { return strings.HasPrefix(pair, "PATH=") })
	if i >= 0 {
		l.Env[i] = "PATH=" + bin + ":" + strings.TrimPrefix(l.GetEnv()[i], "PATH=")
	}
	return errors.Join(os.Mkdir(bin, 0o755), os.WriteFile(bin+"/docker", []byte(script+dockerScript), 0o755))
}
