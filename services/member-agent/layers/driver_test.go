//go:build linux

package layers

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// specification is cut down from what nvidia-ctk generates.
const specification = `
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
  - name: all
    containerEdits: {deviceNodes: [{path: /dev/nvidia0}]}
containerEdits:
  deviceNodes: [{path: /dev/nvidiactl}]
  hooks:
    - hookName: createContainer
      path: /usr/bin/nvidia-cdi-hook
      args: [nvidia-cdi-hook, create-symlinks, --link, "libcuda.so.1::/usr/lib/libcuda.so", --link, "../card1::/dev/dri/a"]
    - hookName: createContainer
      path: /usr/bin/nvidia-cdi-hook
      args: [nvidia-cdi-hook, update-ldcache, --folder, /usr/lib]
  mounts:
    - {hostPath: %s, containerPath: /usr/lib/libcuda.so.580.1, options: [ro, nosuid, nodev, bind]}
    - {hostPath: /bin/sh, containerPath: /usr/bin/nvidia-smi, options: [ro, nosuid, nodev, bind]}
    - {hostPath: /run/nvidia-persistenced/socket, containerPath: /run/nvidia-persistenced/socket}
`

func TestTheDriverIsGivenAsCDIDescribes(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	if _, err := Driver(dir); err == nil || !strings.Contains(err.Error(), "no CDI specification") {
		t.Errorf("without one, the error is %v", err)
	}
	library := filepath.Join(dir, "libcuda.so.580.1")
	must(t, os.WriteFile(dir+"/nvidia.yaml", fmt.Appendf(nil, specification, library), 0o644))
	if _, err := Driver(dir); err == nil || !strings.Contains(err.Error(), "out of date") {
		t.Errorf("after an upgrade of the driver, the error is %v", err)
	}
	must(t, exec.CommandContext(t.Context(), "gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.DevNull, "-o",
		library).Run())
	files, err := Driver(dir)
	must(t, err)
	var got []string
	for _, file := range files {
		got = append(got, file.GetPath()+" "+file.GetSource()+file.GetLinkTo())
	}
	if !slices.Equal(got, []string{
		"/usr/lib/libcuda.so.580.1 " + library, "/usr/bin/nvidia-smi /bin/sh",
		"/usr/lib/libcuda.so libcuda.so.1", "/usr/lib/libcuda.so.1 /usr/lib/libcuda.so.580.1",
		DriverLibraries + "/libcuda.so libcuda.so.1", DriverLibraries + "/libcuda.so.1 /usr/lib/libcuda.so.580.1",
	}) {
		t.Errorf("got %q", got)
	}
}
