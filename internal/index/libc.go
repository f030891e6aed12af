package index

import (
	"debug/elf"
	"fmt"
	"strings"
)

// leastLibc returns the newest version of the GNU C library that any of the programs and libraries asks for.
// Their packages' labels would not do: what was compiled on this machine has none.
func leastLibc(files []file) string {
	newest := -1
	for _, f := range files {
		// A compiler's sysroot is linked against, and never run.
		if (f.executable || strings.Contains(f.name, ".so")) && f.path != "" && !strings.Contains(f.path, "/sysroot/") {
			newest = max(newest, minorVersion(f.path))
		}
	}
	if newest < 0 {
		return ""
	}
	return fmt.Sprint("2.", newest)
}

func minorVersion(path string) int {
	program, err := elf.Open(path)
	if err != nil {
		return -1
	}
	defer program.Close()
	newest := -1
	libraries, _ := program.DynamicVersionNeeds() // A static program has none.
	for _, library := range libraries {
		for _, need := range library.Needs {
			var minor int
			if _, err := fmt.Sscanf(need.Dep, "GLIBC_2.%d", &minor); err == nil && need.Flags&elf.VER_FLG_WEAK == 0 {
				newest = max(newest, minor)
			}
		}
	}
	return newest
}
