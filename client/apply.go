package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ApplyOptions tunes an apply.
type ApplyOptions struct {
	// DryRun says what would happen, and neither changes nor uploads anything.
	DryRun bool
	// Ship is for the directories that a file names.
	Ship ShipOptions
}

// Apply creates or changes programs and submits tasks, all or none. What a definition leaves out gets its default.
func (c *Client) Apply(ctx context.Context, definitions []*pb.Definition, opts ApplyOptions) (*pb.WriteReply, error) {
	req := &pb.ApplyRequest{Key: newKey(), DryRun: opts.DryRun}
	for _, def := range definitions {
		if def = proto.CloneOf(def); def.GetProgram() != nil {
			def.Program.Keyspace = cmp.Or(def.GetProgram().GetKeyspace(), c.keyspace)
		}
		req.Definitions = append(req.Definitions, def)
	}
	return c.write(ctx, bus.Apply, req)
}

// File is a YAML or JSON file of definitions that has been read and checked.
type File struct {
	parsed *spec.File
	// dir is what ship is relative to.
	dir string
}

// ReadFile reads definitions. It needs no fleet. An error names each line at fault.
func ReadFile(path string) (*File, error) {
	f, err := os.Open(path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("cannot read %s: %w; check the path", path, pathErr.Err)
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a directory; name a YAML or JSON file in it", path)
	}
	return Read(f, path, filepath.Dir(path))
}

// Read is ReadFile for definitions that come from elsewhere. name is for errors, and ship is relative to dir.
func Read(r io.Reader, name, dir string) (*File, error) {
	data, err := io.ReadAll(io.LimitReader(r, spec.MaxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", name, err)
	}
	parsed, err := spec.Parse(name, data)
	if err != nil {
		return nil, err
	}
	file := &File{parsed, dir}
	for _, def := range parsed.Definitions {
		if err := file.readEach(def); err != nil {
			return nil, err
		}
		switch info, err := os.Stat(file.path(def.Ship)); {
		case def.Ship == "":
		case err != nil:
			return nil, parsed.Errorf(def, "ship", "ship: there is no directory %s; the path is relative to this file",
				file.path(def.Ship))
		case !info.IsDir():
			return nil, parsed.Errorf(def, "ship", "ship: %s is a file; ship the directory that holds it, as in ship: %s",
				def.Ship, filepath.Dir(def.Ship))
		}
	}
	return file, nil
}

func (f *File) path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(f.dir, name)
}

func (f *File) readEach(def *spec.Definition) error {
	for i, each := range def.Each {
		if each.File == "" {
			continue
		}
		text, err := ReadItems(f.path(each.File))
		if err != nil {
			return f.parsed.Errorf(def, each.Key, "each: %w; name a file relative to this one, or give a list", err)
		}
		def.Each[i].Text = text
	}
	return nil
}

// withItems returns a copy of a definition whose steps name their stored lines.
func (c *Client) withItems(
	ctx context.Context, keyspace string, def *spec.Definition, dryRun bool,
) (*pb.Definition, error) {
	stored := proto.CloneOf(def.Definition)
	for _, each := range def.Each {
		items, err := c.storeItems(ctx, keyspace, each.Text, dryRun)
		if err != nil {
			return nil, err
		}
		stored.Recipe.Steps[slices.Index(def.GetRecipe().GetSteps(), each.Step)].Each = items
	}
	return stored, nil
}

// Applied is what became of one definition.
type Applied struct {
	*pb.Effect
	// Definition is as it was understood, with its defaults.
	Definition *pb.Definition
	// Shipment is nil if nothing is shipped.
	Shipment *Shipment
	// Layers has been sent.
	Layers *Layers
}

// ApplyFile ships what a file names and applies its definitions, all or none.
func (c *Client) ApplyFile(ctx context.Context, file *File, opts ApplyOptions) ([]Applied, error) {
	applied, definitions :=
		make([]Applied, len(file.parsed.Definitions)), make([]*pb.Definition, len(file.parsed.Definitions))
	shipments := map[string]*Shipment{}
	for i, def := range file.parsed.Definitions {
		keyspace := cmp.Or(def.GetProgram().GetKeyspace(), c.keyspace)
		var err error
		if definitions[i], err = c.withItems(ctx, keyspace, def, opts.DryRun); err != nil {
			return nil, file.parsed.Errorf(def, "each", "each: %w", err)
		}
		definitions[i].Program.Keyspace = keyspace
		if applied[i], err = c.upload(ctx, file, def, definitions[i], opts, shipments); err != nil {
			return nil, err
		}
		if applied[i].Definition, err = definition.Complete(definitions[i]); err != nil {
			return nil, file.parsed.Errorf(def, "", "%w", err)
		}
	}
	reply, err := c.Apply(ctx, definitions, opts)
	if problem, ok := errors.AsType[*fleet.Problem](err); ok && problem.GetKey() != "" &&
		int(problem.GetDefinition()) < len(applied) {
		return nil, file.parsed.Errorf(file.parsed.Definitions[problem.GetDefinition()], problem.GetKey(), "%w", err)
	}
	if err != nil {
		return nil, err
	}
	for i, effect := range reply.GetEffects()[:min(len(applied), len(reply.GetEffects()))] {
		applied[i].Effect = effect
	}
	return applied, nil
}

// upload completes a definition with its code and layers. shipments has what the file's earlier ones have shipped.
func (c *Client) upload(ctx context.Context, file *File, written *spec.Definition, def *pb.Definition,
	opts ApplyOptions,
	shipments map[string]*Shipment,
) (applied Applied, err error) {
	wanted := LayerOptions{
		Environment: written.Environment, Data: written.Data, Image: written.Image, ImageSecret: written.ImageSecret,
		Dir: file.dir,
	}
	if written.Ship != "" {
		wanted.Ship = file.path(written.Ship)
	}
	atKey := func(err error) error {
		field, _ := errors.AsType[*definition.FieldError](err)
		return file.parsed.Errorf(written, cmp.Or(field, &definition.FieldError{}).Key, "%w", err)
	}
	steps, err := c.findStepLayers(ctx, file, written, def, wanted, opts.DryRun)
	if err != nil {
		return applied, err
	}
	if applied.Layers, err = c.findLayers(ctx, def, wanted, opts.DryRun); err != nil {
		return applied, atKey(err)
	}
	if dir, keyspace := wanted.Ship, def.GetProgram().GetKeyspace(); dir != "" {
		opts.Ship.Layers = def.GetSpec().GetLayers()
		for _, step := range steps {
			opts.Ship.Layers = slices.Concat(opts.Ship.Layers, step.def.GetSpec().GetLayers())
		}
		key := fmt.Sprintf("%s %q %v", keyspace, dir, opts.Ship.Layers)
		if shipments[key] == nil {
			if shipments[key], err = c.ship(ctx, keyspace, dir, opts.Ship, opts.DryRun); err != nil {
				return applied, file.parsed.Errorf(written, "ship", "cannot ship %s: %w", dir, err)
			}
		}
		applied.Shipment = shipments[key]
		def.Spec.Ship, def.Spec.ShipDigest = applied.Shipment.Manifest, applied.Shipment.Digest
		if def.GetPool() == nil {
			def.Spec.Workdir, def.Program.Revision = applied.Shipment.Workdir, applied.Shipment.Revision
		}
	}
	if err := applied.Layers.Send(ctx, opts.Ship.Progress); err != nil {
		return applied, atKey(err)
	}
	for _, step := range steps {
		if err := step.send(ctx, def.GetSpec(), opts.Ship.Progress); err != nil {
			return applied, file.parsed.Errorf(written, step.key, "%s: %w", step.key, err)
		}
		applied.Layers.plan.Warnings = append(applied.Layers.plan.Warnings, step.Warnings()...)
	}
	return applied, nil
}

// stepLayers are those of a step with an environment of its own, found as for a task of that step alone.
type stepLayers struct {
	*Layers
	key  string
	step *pb.Step
	def  *pb.Definition
}

// findStepLayers must be given a definition that has none of the task's own layers yet.
func (c *Client) findStepLayers(ctx context.Context, file *File, written *spec.Definition, def *pb.Definition,
	wanted LayerOptions, dryRun bool,
) (steps []stepLayers, err error) {
	for _, i := range slices.Sorted(maps.Keys(written.StepEnvironments)) {
		own := stepLayers{key: fmt.Sprintf("steps.%d.environment", i+1), step: def.Recipe.Steps[i], def: proto.CloneOf(def)}
		own.def.Recipe.Steps, wanted.Environment = own.def.Recipe.Steps[i:i+1], written.StepEnvironments[i]
		proto.Merge(own.def.GetSpec(), &pb.Spec{Env: own.step.GetEnv()})
		if own.Layers, err = c.findLayers(ctx, own.def, wanted, dryRun); err != nil {
			return nil, file.parsed.Errorf(written, own.key, "%w", err)
		}
		steps = append(steps, own)
	}
	return steps, nil
}

// send stores the layers, and gives them to the step. task is the spec that has the shipped code.
func (s stepLayers) send(ctx context.Context, task *pb.Spec, progress func(sending bool, done, total uint64)) error {
	own := s.def.GetSpec()
	own.Ship, own.ShipDigest, own.Workdir = task.GetShip(), task.GetShipDigest(), task.GetWorkdir()
	if err := s.Send(ctx, progress); err != nil {
		return err
	}
	for _, layer := range own.GetLayers() {
		if layer.GetServedBy() != "" && !slices.Contains(fleet.LayerManifests(task), layer.GetManifest()) {
			return fmt.Errorf("the store has no room for %s; delete work or data that you no longer need", layer.GetPath())
		}
	}
	s.step.Env, s.step.Environment = nil, &pb.Spec{
		Layers: own.GetLayers(), Env: own.GetEnv(), EntryPoint: own.GetEntryPoint(),
		Setup: own.GetSetup(), SetupInputs: own.GetSetupInputs(),
	}
	return nil
}
