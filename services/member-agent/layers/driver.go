//go:build linux

package layers

import (
	"debug/elf"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"tags.cncf.io/container-device-interface/pkg/cdi"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// DriverLibraries is where an image finds the driver's libraries by the names that programs ask for. NVIDIA's own
// images look there anyway. It stands in for CDI's hook that runs ldconfig, as root, on the image.
const DriverLibraries = "/usr/local/nvidia/lib64"

// Driver reads the member's CDI specifications, and returns what an image needs of its NVIDIA driver.
// The devices are left out, since the sandbox gives those to every guest that has cards.
func Driver(specDirs ...string) (files []*pb.DriverFile, err error) {
	if specDirs == nil {
		specDirs = cdi.DefaultSpecDirs
	}
	specs, _ := cdi.NewCache(cdi.WithSpecDirs(specDirs...), cdi.WithAutoRefresh(false)) // It never fails.
	nvidia := specs.GetVendorSpecs("nvidia.com")
	// A later directory overrides an earlier one.
	slices.Reverse(nvidia)
	i := slices.IndexFunc(nvidia, func(spec *cdi.Spec) bool { return spec.GetClass() == "gpu" })
	if i < 0 {
		return nil, errors.Join(fmt.Errorf("it has no CDI specification of nvidia.com/gpu in %s",
			strings.Join(specDirs, " or ")), errors.Join(slices.Concat(slices.Collect(maps.Values(specs.GetErrors()))...)...))
	}
	edits, links := nvidia[i].ContainerEdits, map[string]string{}
	for _, mount := range edits.Mounts {
		// What lies there is the sockets of the driver's daemons, which a guest without an image does not get either.
		if home.Within("/run", mount.HostPath) || home.Within("/var/run", mount.HostPath) {
			continue
		}
		files = append(files, &pb.DriverFile{Path: filepath.Clean(mount.ContainerPath), Source: mount.HostPath})
		name, err := libraryName(mount.HostPath)
		if err != nil {
			return nil, fmt.Errorf("%s is out of date: %w", nvidia[i].GetPath(), err)
		}
		if name != "" {
			links[filepath.Join(DriverLibraries, name)] = mount.ContainerPath
			links[filepath.Join(filepath.Dir(mount.ContainerPath), name)] = mount.ContainerPath
		}
	}
	for _, hook := range edits.Hooks {
		for _, arg := range hook.Args {
			to, link, found := strings.Cut(strings.TrimPrefix(arg, "--link="), "::")
			if !found || !slices.Contains(hook.Args, "create-symlinks") || home.Within("/dev", link) {
				continue
			}
			if links[link] = to; links[filepath.Join(DriverLibraries, to)] != "" {
				links[filepath.Join(DriverLibraries, filepath.Base(link))] = to
			}
		}
	}
	for _, link := range slices.Sorted(maps.Keys(links)) {
		if !slices.ContainsFunc(files, func(file *pb.DriverFile) bool { return file.GetPath() == link }) {
			files = append(files, &pb.DriverFile{Path: link, LinkTo: links[link]})
		}
	}
	return files, nil
}

// libraryName is the name by which programs ask for a file, or "" if that is no library of this architecture.
func libraryName(path string) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", err
	}
	file, err := elf.Open(path)
	if err != nil {
		return "", nil // It is firmware or a setting.
	}
	defer file.Close()
	if names, _ := file.DynString(elf.DT_SONAME); len(names) == 1 && file.Class == elf.ELFCLASS64 {
		return names[0], nil
	}
	return "", nil
}
