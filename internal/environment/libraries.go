package environment

import (
	"debug/elf"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/index"
)

// ofLibc matches the parts of the C library, which cannot be mixed with those of another release.
var ofLibc = regexp.MustCompile(`^(ld-linux|lib(c|m|dl|rt|util|pthread|resolv|anl)\.so)`)

// addLibraries takes along the system's libraries that the interpreter and its own modules load, such as OpenSSL.
// A member with another distribution may have other versions of them, or none.
func (p *interpreter) addLibraries(own *Layer) {
	usual, _ := filepath.Glob("/usr/lib/*-linux-gnu") // The pattern is well formed.
	usual = append(usual, "/usr/lib64", "/usr/lib", "/usr/local/lib")
	pending := append((&Environment{Prefix: p.prefix}).glob("lib/"+p.name+"/lib-dynload/*.so"), p.program)
	pending = append(pending, (&Environment{Prefix: p.prefix}).glob("lib64/"+p.name+"/lib-dynload/*.so")...)
	found := map[string]string{}
	for ; len(pending) > 0; pending = pending[1:] {
		names, dirs := imports(pending[0])
		for _, name := range names {
			if found[name] != "" || ofLibc.MatchString(name) || name != filepath.Base(name) {
				continue
			}
			dirs := slices.Concat(dirs, usual)
			holdsIt := func(dir string) bool { return isProgram(filepath.Join(dir, name)) }
			if i := slices.IndexFunc(dirs, holdsIt); i >= 0 {
				found[name] = filepath.Join(dirs[i], name)
				pending = append(pending, found[name])
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(found)) {
		if index.OfTheSystem(p.prefix) || !home.Within(p.prefix, found[name]) {
			at := filepath.Join(ownLibraries, name, name)
			own.Source.Parts = append(own.Source.Parts, index.Part{From: found[name], At: at})
			own.Libraries = append(own.Libraries, filepath.Join(own.Path, at))
		}
	}
}

// imports returns the libraries that a program or library loads, and the directories in which it looks first.
func imports(path string) (names, dirs []string) {
	f, err := elf.Open(path)
	if err != nil {
		return nil, nil
	}
	defer f.Close()
	names, _ = f.ImportedLibraries() // A static program has none.
	for _, tag := range []elf.DynTag{elf.DT_RPATH, elf.DT_RUNPATH} {
		lists, _ := f.DynString(tag) // The same.
		for _, list := range lists {
			dirs = append(dirs, filepath.SplitList(strings.ReplaceAll(list, "$ORIGIN", filepath.Dir(path)))...)
		}
	}
	return names, dirs
}
