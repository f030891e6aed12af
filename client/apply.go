package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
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
			return nil, parsed.Errorf(def, "ship", "ship: there is no directory %s; the path is relative to this file", file.path(def.Ship))
		case !info.IsDir():
			return nil, parsed.Errorf(def, "ship", "ship: %s is a file; ship the directory that holds it, as in ship: %s", def.Ship, filepath.Dir(def.Ship))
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
func (c *Client) withItems(ctx context.Context, keyspace string, def *spec.Definition, dryRun bool) (*pb.Definition, error) {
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
}

// ApplyFile ships what a file names and applies its definitions, all or none.
func (c *Client) ApplyFile(ctx context.Context, file *File, opts ApplyOptions) ([]Applied, error) {
	applied, definitions := make([]Applied, len(file.parsed.Definitions)), make([]*pb.Definition, len(file.parsed.Definitions))
	shipments := map[[2]string]*Shipment{}
	for i, def := range file.parsed.Definitions {
		keyspace := cmp.Or(def.GetProgram().GetKeyspace(), c.keyspace)
		var err error
		if definitions[i], err = c.withItems(ctx, keyspace, def, opts.DryRun); err != nil {
			return nil, file.parsed.Errorf(def, "each", "each: %w", err)
		}
		definitions[i].Program.Keyspace = keyspace
		if dir := file.path(def.Ship); def.Ship != "" {
			key := [2]string{keyspace, dir}
			if shipments[key] == nil {
				if shipments[key], err = c.ship(ctx, keyspace, dir, opts.Ship, opts.DryRun); err != nil {
					return nil, file.parsed.Errorf(def, "ship", "cannot ship %s: %w", dir, err)
				}
			}
			applied[i].Shipment = shipments[key]
			definitions[i].Spec.Ship, definitions[i].Spec.ShipDigest = shipments[key].Manifest, shipments[key].Digest
			if def.GetPool() == nil {
				definitions[i].Spec.Workdir, definitions[i].Program.Revision = shipments[key].Workdir, shipments[key].Revision
			}
		}
		if applied[i].Definition, err = definition.Complete(definitions[i]); err != nil {
			return nil, file.parsed.Errorf(def, "", "%w", err)
		}
	}
	reply, err := c.Apply(ctx, definitions, opts)
	if problem, ok := errors.AsType[*fleet.Problem](err); ok && problem.GetKey() != "" && int(problem.GetDefinition()) < len(applied) {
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
