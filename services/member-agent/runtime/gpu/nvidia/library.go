//go:build linux && (amd64 || arm64)

package nvidia

import "github.com/ebitengine/purego"

// library is never closed, since an abandoned call may still be inside it.
type library uintptr

func load(path string) (library, error) {
	handle, err := purego.Dlopen(path, purego.RTLD_LAZY|purego.RTLD_LOCAL)
	return library(handle), err
}

// bind points a function variable at the first of these symbols that exists.
func (l library) bind(function any, names ...string) bool {
	for _, name := range names {
		if address, err := purego.Dlsym(uintptr(l), name); err == nil {
			purego.RegisterFunc(function, address)
			return true
		}
	}
	return false
}
