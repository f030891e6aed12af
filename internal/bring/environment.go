package bring

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/environment"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/ignore"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// platform is what this machine's programs run on.
var platform = runtime.GOOS + "/" + runtime.GOARCH

var assignment = regexp.MustCompile(`^\w+=`)

func (p *Plan) addEnvironment(ctx context.Context) error {
	e, err := p.chooseEnvironment()
	if e == nil {
		return err
	}
	status, err := p.fleet.Status(ctx)
	if err != nil {
		return err
	}
	system, architecture, _ := strings.Cut(platform, "/")
	if have := status.GetArchitectures(); system != "linux" || len(have) > 0 && !slices.Contains(have, architecture) {
		return p.buildThere(e)
	}
	if err := p.takeAlong(ctx, e); err != nil && e.Chosen {
		return fmt.Errorf("%s: %w; --environment none runs without it", e.Prefix, err)
	} else if err != nil {
		p.warn("the environment %s stays here: %v", e.Prefix, err)
	}
	return nil
}

// chooseEnvironment returns nil if none is to come along.
func (p *Plan) chooseEnvironment() (*environment.Environment, error) {
	switch named := p.request.Environment; {
	case strings.EqualFold(named, environment.None):
		return nil, nil
	case assignment.MatchString(named):
		return nil, errors.New("it takes the path of a conda or virtual environment; variables go in env")
	case named != "":
		return environment.Open(p.path(named))
	case p.request.Image != "" || p.def.GetPool() != nil || p.def.GetAccount() != nil:
		return nil, nil
	}
	e := environment.Find(p.request.Workdir)
	if e == nil {
		return nil, nil
	}
	// Nobody has asked for these. Work that makes its own has no use for them, and might fail on finding one there.
	if (!e.Chosen || e.IsBase()) && environment.Installs(p.request.Dir, p.def.GetSpec().GetSetup()) {
		return nil, nil
	}
	// A program would be restarted by every apply from a shell with another environment.
	if isTask := p.def.GetTask() != nil || p.def.GetRecipe() != nil; (e.IsBase() || !isTask) && !p.uses(e) {
		return nil, nil
	}
	return e, nil
}

func (p *Plan) uses(e *environment.Environment) bool {
	spec, recipe := p.def.GetSpec(), p.def.GetRecipe()
	words := slices.Concat(spec.GetCommand(), spec.GetSetup(), recipe.GetOnRevert())
	for _, step := range recipe.GetSteps() {
		words = slices.Concat(words, step.GetCommand(), step.GetPlan())
	}
	return e.UsedBy(p.request.Dir, words)
}

// buildThere has members make an environment whose programs they could not run.
func (p *Plan) buildThere(e *environment.Environment) error {
	spec, named := p.def.GetSpec(), p.request.Environment != ""
	if !named && (!p.uses(e) || environment.Installs(p.request.Dir, spec.GetSetup())) {
		return nil
	}
	why := fmt.Sprintf("the environment %s is for %s, which no member runs", e.Prefix, platform)
	build := e.Build(p.request.Workdir)
	if build == nil {
		why += fmt.Sprintf(", and there is no shipped %s to build one from", strings.Join(e.LockFiles(), " or "))
		if named {
			return fmt.Errorf("%s; add one, or use --image", why)
		}
		p.warn("%s, so the work runs without it; add one, or use --image", why)
		return nil
	}
	p.warn("%s, so each member builds its own from %s with %s, once", why, build.Inputs[0], build.Tool)
	if len(spec.GetSetup()) == 0 {
		spec.SetupInputs = build.Inputs
	}
	spec.Setup, spec.EntryPoint = build.Setup(spec.GetSetup()), build.EntryPoint()
	return nil
}

func (p *Plan) takeAlong(ctx context.Context, e *environment.Environment) error {
	if holdsKeys(e.Prefix) {
		return errors.New("it holds all of your home directory, with its keys; make one in a directory of its own")
	}
	activation, err := e.Activate(ctx)
	if err != nil {
		return err
	}
	parts, err := e.Layers(activation)
	if err != nil {
		return err
	}
	for i, part := range parts {
		layer := &pb.Layer{Architecture: runtime.GOARCH, Libraries: part.Libraries}
		if i == 0 {
			layer.SearchPath = activation.SearchPath
		}
		if err := p.addPart(part, layer, nil); err != nil {
			return err
		}
	}
	comes := func(dir string) bool {
		return !holdsKeys(dir) && dir != p.request.Workdir && e.CheckEditable(dir) == nil
	}
	for _, dir := range e.Editables(comes) {
		switch refusal := e.CheckEditable(dir); {
		case p.ships(dir):
		case holdsKeys(dir):
			p.warn("the environment imports from %s, which holds your keys and stays here", dir)
		case refusal != nil:
			p.warn("the environment imports from %s, which stays here: %v; if the work needs it, add --data", dir, refusal)
		default:
			part, check := environment.Editable(dir, p.request.EditableLimit)
			if err := p.addPart(part, &pb.Layer{}, check); err != nil {
				p.warn("the environment imports from %s, which stays here: %v", dir, err)
			}
		}
	}
	for name, value := range activation.Variables {
		p.setVariable(name, value)
	}
	for _, name := range activation.Withheld {
		if _, set := p.def.GetSpec().GetEnv()[name]; !set && !slices.Contains(p.def.GetSpec().GetSecrets(), name) {
			p.warn("activation sets %s, which looks like a secret and stays here; "+
				"give it with `sublet secret set %[1]s` and --secret %[1]s, or if it is none, with --env %[1]s", name)
		}
	}
	return nil
}

func (p *Plan) addPart(part environment.Layer, layer *pb.Layer, check func() error) error {
	layer.Kind, layer.Origin = fleet.EnvironmentLayer, part.Origin
	layers, err := p.show(layer, p.places(part.Path)...)
	if len(layers) > 0 {
		p.items = append(p.items, &item{key: "environment", layers: layers, source: part.Source, check: check})
	}
	return err
}

// ships reports whether a directory is part of the shipped code.
func (p *Plan) ships(dir string) bool {
	workdir := p.request.Workdir
	if workdir == "" || !home.Within(workdir, dir) {
		return workdir != "" && home.Resolve(dir) == workdir
	}
	if dir == workdir {
		return true
	}
	rules, name := ignore.New(workdir), ""
	for step := range strings.SplitSeq(strings.TrimPrefix(dir, workdir+"/"), "/") {
		if name = filepath.Join(name, step); rules.Skip(name, true) {
			return false
		}
	}
	return home.Within(workdir, home.Resolve(dir))
}
