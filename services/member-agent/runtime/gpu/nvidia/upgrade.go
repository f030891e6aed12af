//go:build linux && (amd64 || arm64)

package nvidia

import (
	"path/filepath"
	"structs"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

const upgraded = "its driver has been upgraded or removed, and no new process can use it; reboot the machine"

// installation is where a library was loaded from. Its usual name is a link to a file that is named for its version,
// which has to be that of the kernel's module. A process that has loaded it is not told when it is replaced.
type installation struct{ link, file string }

// installationOf asks the loader about one of a library's symbols. The zero value never seems replaced.
func installationOf(lib library, symbol string) (in installation) {
	// This is Dl_info.
	type place struct {
		_    structs.HostLayout
		path *byte
		_    [3]uintptr
	}
	var (
		dladdr func(uintptr, *place) int32
		found  place
	)
	address, err := purego.Dlsym(uintptr(lib), symbol)
	if err == nil && lib.bind(&dladdr, "dladdr") && dladdr(address, &found) != 0 {
		in.link = unix.BytePtrToString(found.path)
		in.file = in.current()
	}
	return in
}

func (in installation) current() string {
	file, _ := filepath.EvalSymlinks(in.link) // It has been removed.
	return file
}

func (in installation) replaced() bool { return in.file != "" && in.current() != in.file }
