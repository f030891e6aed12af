package environment

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/index"
)

// What a virtual environment takes along from the system lies in it, under these names.
const ownPython, ownLibraries = ".sublet/python", ".sublet/libraries"

// interpreter is the Python that a virtual environment was made from.
type interpreter struct {
	env *Environment
	// config is the text of pyvenv.cfg.
	config string
	// program is free of links, and lies in prefix/bin. name is as in python3.12.
	program, prefix, name string
}

func setting(name string) *regexp.Regexp { return regexp.MustCompile(`(?m)^` + name + ` *= *(.*?) *$`) }

func (e *Environment) interpreter() (*interpreter, error) {
	config, err := e.read(filepath.Join(e.Prefix, "pyvenv.cfg"))
	if err != nil {
		return nil, err
	}
	p := &interpreter{env: e, config: string(config), program: home.Resolve(filepath.Join(e.bin(), "python"))}
	if dirs := e.sitePackages(); len(dirs) > 0 {
		p.name = filepath.Base(filepath.Dir(dirs[0]))
	}
	// One made with --copies has no link to follow.
	if dir := setting("home").FindStringSubmatch(p.config); dir != nil && home.Within(home.Resolve(e.Prefix), p.program) {
		p.program = home.Resolve(filepath.Join(dir[1], p.name))
	}
	p.prefix = filepath.Dir(filepath.Dir(p.program))
	if p.name == "" || !exists(p.program) || !exists(p.prefix, "lib", p.name) && !exists(p.prefix, "lib64", p.name) {
		return nil, fmt.Errorf("the Python that it was made from is gone (%s); make it again", p.program)
	}
	// Of ~/.local, only what is Python's is taken.
	if !e.Chosen && e.hidden(p.prefix) && inHome(p.prefix) != ".local" {
		return nil, fmt.Errorf("its Python is in %s, and %w; activate the environment to take it", p.prefix, errHidden)
	}
	if !e.Chosen && !exists(p.prefix, "lib", p.name, "os.py") && !exists(p.prefix, "lib64", p.name, "os.py") {
		return nil, fmt.Errorf("%s is no installation of Python; make the environment again", p.prefix)
	}
	return p, nil
}

func (e *Environment) sitePackages() (dirs []string) {
	for _, dir := range e.glob("lib/py*") {
		// Conda has a link from python3.1 to the real one.
		if info, err := os.Lstat(dir); err == nil && info.IsDir() && exists(dir, "site-packages") {
			dirs = append(dirs, filepath.Join(dir, "site-packages"))
		}
	}
	return dirs
}

// outsideVirtual passes over whatever lies beside the directories that packages install into.
func outsideVirtual(name string, _ bool) bool {
	return !strings.Contains(name, "/") &&
		!slices.Contains([]string{"pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man"}, name)
}

func (p *interpreter) sharesPackages() bool {
	value := setting("include-system-site-packages").FindStringSubmatch(p.config)
	return value != nil && strings.EqualFold(value[1], "true")
}

// unused passes over what an installation of Python holds besides the interpreter. It may be all of ~/.local.
func (p *interpreter) unused(name string, _ bool) bool {
	switch dir, base := filepath.Split(name); {
	case dir == "":
		return !slices.Contains([]string{"bin", "lib", "lib64", "include"}, base)
	case dir == "bin/":
		return !strings.HasPrefix(base, "py")
	case strings.HasPrefix(base, "libpython") && strings.HasSuffix(base, ".a"):
		return true
	case filepath.Base(dir) == p.name:
		return base == "test" || base == "site-packages" && !p.sharesPackages()
	}
	return false
}

// layers completes the virtual environment's own layer, and adds the interpreter's.
func (p *interpreter) layers(own Layer) []Layer {
	seenAt := p.program
	python := Layer{Path: p.prefix, Origin: "its interpreter", Source: index.Source{Programs: true}}
	switch conda := at(p.prefix, false); {
	case conda != nil:
		python.Source.Parts = []index.Part{withoutActivation(p.env.whole(p.prefix))}
	case index.OfTheSystem(p.prefix):
		// At its own path it would replace the member's Python, or need a place among the member's files.
		seenAt = filepath.Join(p.env.Prefix, ownPython, "bin", filepath.Base(p.program))
		own.Source.Parts = append(own.Source.Parts, p.systemParts()...)
		p.addLibraries(&own)
	default:
		python.Source.Parts = []index.Part{{From: p.prefix, Skip: p.unused, Follow: p.env.follows}}
		p.addLibraries(&own)
	}
	// The links that led to the interpreter may have gone through others, which do not travel.
	for _, link := range p.env.glob("bin/py*") {
		if home.Resolve(link) == p.program {
			own.Source.Links["bin/"+filepath.Base(link)] = seenAt
		}
	}
	own.Source.Files["pyvenv.cfg"] = setting("home").ReplaceAllLiteralString(p.config, "home = "+filepath.Dir(seenAt))
	if python.Source.Parts == nil {
		return []Layer{own}
	}
	return []Layer{own, python}
}

// withoutActivation is for an environment that is not activated, and whose scripts have not been looked through.
func withoutActivation(part index.Part) index.Part {
	skip := part.Skip
	part.Skip = func(name string, isDir bool) bool { return name == "etc/conda" || skip(name, isDir) }
	return part
}

// systemParts are the interpreter's files in /usr. Python finds its library from wherever its program is.
func (p *interpreter) systemParts() (parts []index.Part) {
	names := []string{"bin/" + filepath.Base(p.program), "lib/" + p.name, "lib64/" + p.name, "include/" + p.name}
	if p.sharesPackages() {
		names = append(names, "lib/python3/dist-packages", "local/lib/"+p.name, "local/lib64/"+p.name)
	}
	for _, name := range names {
		if exists(p.prefix, name) {
			parts = append(parts, index.Part{
				From: filepath.Join(p.prefix, name), At: ownPython + "/" + name,
				Skip: func(inner string, isDir bool) bool { return p.unused(name+"/"+inner, isDir) },
			})
		}
	}
	return parts
}
