package bring

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/environment"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Code says how layers bear on what is shipped from a directory.
type Code struct {
	workdir string
	layers  []*pb.Layer
	// covered has the names that layers are shown at or were made from.
	covered fleet.Set
	// editable lists the directories from which an environment imports.
	editable []string
}

// CodeBeside is for the directory at workdir.
func CodeBeside(workdir string, layers []*pb.Layer) Code {
	c := Code{workdir: workdir, layers: layers, covered: fleet.Set{}}
	for _, layer := range layers {
		c.cover(layer.GetPath())
		origin := layer.GetOrigin()
		if layer.GetKind() == fleet.ImageLayer {
			origin = origin[:max(0, strings.LastIndexByte(origin, '@'))]
		}
		if filepath.IsAbs(origin) && layer.GetDataSet() == "" {
			c.cover(home.Resolve(origin))
		}
		if e, err := environment.Open(layer.GetPath()); err == nil && len(layer.GetSearchPath()) > 0 {
			for _, dir := range e.Editables(func(string) bool { return false }) {
				if !holdsKeys(dir) {
					c.editable = append(c.editable, home.Resolve(dir))
				}
			}
		}
	}
	return c
}

// cover leaves out a path or the first link on the way to it, since nothing can be mounted behind a link.
func (c Code) cover(path string) {
	inside, ok := strings.CutPrefix(path, c.workdir+"/")
	if !ok {
		return
	}
	name := ""
	for step := range strings.SplitSeq(inside, "/") {
		name = filepath.Join(name, step)
		if info, err := os.Lstat(filepath.Join(c.workdir, name)); err == nil && info.Mode()&os.ModeSymlink != 0 {
			break
		}
	}
	c.covered.Add(name)
}

// Covered reports whether a name is a layer's, and so is not shipped as code.
func (c Code) Covered(name string) bool { return c.covered.Has(name) }

// Needed reports whether a name is shipped even if git ignores it, since an editable install cannot do without it.
func (c Code) Needed(name string) bool {
	return environment.Built(name) &&
		slices.ContainsFunc(c.editable, func(dir string) bool { return home.Within(dir, filepath.Join(c.workdir, name)) })
}

// Shows reports whether a link leads to something that a layer shows.
func (c Code) Shows(link string) bool {
	to, err := os.Readlink(filepath.Join(c.workdir, link))
	if !filepath.IsAbs(to) {
		to = filepath.Join(c.workdir, filepath.Dir(link), to)
	}
	return err == nil && slices.ContainsFunc(c.layers, func(layer *pb.Layer) bool {
		return layer.GetKind() != fleet.ImageLayer && home.Within(layer.GetPath(), to)
	})
}
