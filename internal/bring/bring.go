// Package bring makes layers of the environment, data and image that work is submitted with, and gets them to a fleet.
//
// Planning is quick, and says where each layer will be, so that the shipped code can leave them out.
// Sending then reads and uploads. What the store has no room for is served from here.
package bring

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/index"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Fleet is what bringing needs of a connection, in one keyspace.
type Fleet struct {
	Store    remote.Client
	Home     home.Home
	Status   func(context.Context) (*pb.Status, error)
	DataSets func(context.Context) ([]*pb.DataSet, error)
	// Run runs a task of one subtask to its end, puts its files into dir, and deletes it.
	Run func(ctx context.Context, task *pb.Definition, dir string) error
}

// Request is what a user has asked for.
type Request struct {
	// Dir is what paths are relative to. Workdir is where guests see the shipped directory, or "" if none is.
	Dir, Workdir       string
	Environment        string
	Data               []string
	Image, ImageSecret string
	// EditableLimit is as the limit on a shipped directory.
	EditableLimit uint64
	// DryRun reads, and sends nothing.
	DryRun bool
}

// Plan is the layers of one definition.
type Plan struct {
	// Warnings tell of what will not be on a member as it is here.
	Warnings []string
	// Read and Sent count bytes while it is sent.
	Read, Sent index.Meter

	fleet   Fleet
	request Request
	def     *pb.Definition
	items   []*item
}

// item is one manifest, and the layers that show it.
type item struct {
	// key is that of a definition which asked for it.
	key    string
	layers []*pb.Layer
	source index.Source
	// check runs after a scan, and may be nil.
	check func() error
	// held has the chunks, once they have been read.
	held chunks
}

// NewPlan finds what a definition needs, and adds the layers to it, though as yet without their manifests.
// An error is a definition.FieldError.
func NewPlan(ctx context.Context, f Fleet, def *pb.Definition, request Request) (*Plan, error) {
	p := &Plan{fleet: f, request: request, def: def}
	dir, err := filepath.Abs(request.Dir)
	if err != nil {
		return nil, err
	}
	if p.request.Dir = home.Resolve(dir); def.GetSpec() == nil {
		def.Spec = &pb.Spec{}
	}
	for _, text := range request.Data {
		if err := p.addData(ctx, text); err != nil {
			return nil, &definition.FieldError{Key: "data", Err: err}
		}
	}
	if err := p.addImage(); err != nil {
		return nil, &definition.FieldError{Key: "image", Err: err}
	}
	if err := p.addEnvironment(ctx); err != nil {
		return nil, &definition.FieldError{Key: "environment", Err: err}
	}
	for _, it := range p.items {
		it.source.Without = without(f, request.Workdir, def.GetSpec().GetLayers(), it.layers[0].GetKind())
	}
	return p, nil
}

// without lists what stays out of a layer of some kind: the fleet's keys, and what travels as something else.
// Data is whole even where other data was named inside it, since that may be shown elsewhere.
func without(f Fleet, workdir string, layers []*pb.Layer, kind pb.LayerKind) []string {
	paths := f.Home.Private()
	if workdir != "" {
		paths = append(paths, workdir)
	}
	for _, layer := range layers {
		if layer.GetKind() == fleet.EnvironmentLayer {
			paths = append(paths, home.Resolve(layer.GetPath()))
		} else if layer.GetKind() == fleet.DataLayer && layer.GetDataSet() == "" && kind != fleet.DataLayer {
			paths = append(paths, home.Resolve(layer.GetOrigin()))
		}
	}
	return paths
}

func (p *Plan) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

// path reads one as a shell would in the request's directory.
func (p *Plan) path(text string) string {
	if user, err := os.UserHomeDir(); err == nil && (text == "~" || len(text) > 1 && text[:2] == "~/") {
		return filepath.Join(user, text[1:])
	}
	if filepath.IsAbs(text) {
		return filepath.Clean(text)
	}
	return filepath.Join(p.request.Dir, text)
}

// places returns where a guest must find what is at a path here. Programs know it both as it was named and with its
// links followed. A link that stays inside the working directory is shipped, and leads to the second by itself.
func (p *Plan) places(named string) []string {
	resolved, workdir := home.Resolve(named), p.request.Workdir
	switch {
	case resolved == named || definition.CheckLayerPath(resolved) != nil:
		return []string{named}
	case workdir != "" && home.Within(workdir, named) && home.Within(workdir, resolved):
		return []string{resolved}
	}
	return []string{named, resolved}
}

// show adds a layer at each of some paths, and returns them.
func (p *Plan) show(layer *pb.Layer, paths ...string) (layers []*pb.Layer, err error) {
	for _, path := range paths {
		if err := definition.CheckLayerPath(path); err != nil {
			return nil, err
		}
		if path == p.request.Workdir {
			return nil, fmt.Errorf("it cannot be shown at %s, which is the working directory", path)
		}
		copied := proto.CloneOf(layer)
		if copied.Path = path; len(layers) > 0 {
			copied.SearchPath, copied.Libraries = nil, nil
		}
		if !slices.ContainsFunc(p.def.GetSpec().GetLayers(), func(l *pb.Layer) bool { return proto.Equal(l, copied) }) {
			layers, p.def.Spec.Layers = append(layers, copied), append(p.def.Spec.Layers, copied)
		}
	}
	return layers, nil
}

// setVariable leaves alone what the user has set.
func (p *Plan) setVariable(name, value string) {
	spec := p.def.GetSpec()
	if _, ok := spec.GetEnv()[name]; ok || slices.Contains(spec.GetSecrets(), name) {
		return
	}
	if spec.Env == nil {
		spec.Env = map[string]string{}
	}
	spec.Env[name] = value
}

// holdsKeys reports whether a directory is the user's home, or above it.
func holdsKeys(dir string) bool {
	user, err := os.UserHomeDir()
	return err == nil && home.Within(home.Resolve(dir), home.Resolve(user))
}
