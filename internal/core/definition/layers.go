package definition

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// MaxLayers bounds those of one spec, each of which is a mount.
const MaxLayers = 64

const maxOriginBytes = 2048

var (
	libcVersion  = regexp.MustCompile(`^(\d{1,3}\.\d{1,3})?$`)
	architecture = regexp.MustCompile(`^[a-z0-9]{0,16}$`)

	// No layer may lie in these, nor cover them or one of the needed.
	guestsOwn = []string{"/proc", "/sys", "/dev", fleet.GuestRoot}
	needed    = []string{"/bin", "/sbin", "/lib", "/lib64", "/etc", "/tmp", "/var/tmp", "/usr/bin", "/usr/lib"}
)

// CheckLayerPath says why a guest cannot be shown an environment or data at a path.
func CheckLayerPath(at string) error {
	if at == "" || CheckWorkdir(at) != nil {
		return fmt.Errorf("%.80q is no plain absolute path of up to %d bytes", at, maxWorkdirBytes)
	}
	covers := func(top, name string) bool { return strings.HasPrefix(name+"/", strings.TrimSuffix(top, "/")+"/") }
	for _, dir := range slices.Concat(guestsOwn, needed) {
		if covers(at, dir) || covers(dir, at) && slices.Contains(guestsOwn, dir) {
			return fmt.Errorf("it cannot be shown at %s, since a guest needs its own %s", at, dir)
		}
	}
	return nil
}

// CheckLayer says what is wrong with a layer.
func CheckLayer(l *pb.Layer) error {
	file, paths := l.GetFile(), slices.Concat(l.GetSearchPath(), l.GetLibraries(), []string{l.GetStartIn()})
	switch {
	case l.GetKind() != fleet.EnvironmentLayer && l.GetKind() != fleet.DataLayer && l.GetKind() != fleet.ImageLayer:
		return errors.New("it is none of an environment, data and an image")
	case !fleet.IsManifest(l.GetManifest()):
		return fmt.Errorf("%.80q is not the id of a manifest", l.GetManifest())
	case file != "" && (l.GetKind() != fleet.DataLayer || file == "." || file == ".." ||
		strings.ContainsAny(file, "/\x00")):
		return fmt.Errorf("%.80q is not the name of a file of data", file)
	case len(l.GetOrigin())+len(file) > maxOriginBytes:
		return fmt.Errorf("its origin is over %d bytes", maxOriginBytes)
	case !libcVersion.MatchString(l.GetLibc()) || !architecture.MatchString(l.GetArchitecture()):
		return fmt.Errorf("%.20q and %.20q are not an architecture and a version", l.GetArchitecture(), l.GetLibc())
	case slices.ContainsFunc(paths, func(name string) bool { return CheckWorkdir(name) != nil }):
		return errors.New("its directories and libraries must have plain absolute paths")
	case l.GetKind() == fleet.ImageLayer && l.GetPath() != "/":
		return errors.New("an image's path is /")
	}
	for _, name := range []string{l.GetServedBy(), l.GetDataSet()} {
		if err := fleet.CheckName(name); err != nil && name != "" {
			return err
		}
	}
	if l.GetKind() == fleet.ImageLayer {
		return nil
	}
	return CheckLayerPath(l.GetPath())
}

func checkLayers(s *pb.Spec) error {
	if len(s.GetLayers()) > MaxLayers {
		return wrong("data", "with the environment's it makes more than %d layers; "+
			"name fewer, larger directories", MaxLayers)
	}
	taken := fleet.Set{}
	for _, l := range s.GetLayers() {
		key := cmp.Or(map[pb.LayerKind]string{
			fleet.EnvironmentLayer: "environment", fleet.ImageLayer: "image",
		}[l.GetKind()], "data")
		switch err := CheckLayer(l); {
		case err != nil:
			return &FieldError{key, err}
		case taken.Has(l.GetPath()) || l.GetPath() == s.GetWorkdir():
			return wrong(key, "something else is shown at %s; choose another place", l.GetPath())
		}
		taken.Add(l.GetPath())
	}
	for _, name := range s.GetSetupInputs() {
		if path.IsAbs(name) || path.Clean(name) != name || strings.HasPrefix(name+"/", "../") {
			return wrong("setup", "its input %.80q is not a path inside the working directory", name)
		}
	}
	if strings.ContainsRune(strings.Join(s.GetEntryPoint(), ""), 0) {
		return wrong("image", "its entry point holds a NUL byte, which no process can be given")
	}
	return nil
}
