package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sublet/sublet/internal/bring"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// LayerOptions says what work takes along besides its code. Each field is as the flag of `sublet run` with its name.
type LayerOptions struct {
	// Environment is a path or "none". The default is the active environment, or the shipped directory's .venv.
	Environment string
	// Data has entries of the form PATH[:AT] or NAME[@VERSION][:AT].
	Data []string
	// Image is a registry's reference or an archive's path. ImageSecret names a secret that holds USER:PASSWORD.
	Image, ImageSecret string

	// Dir is what paths are relative to, and Ship the directory that is to be shipped, if any.
	Dir, Ship string
}

// Layers is the environment, data and image of one definition, on their way to the fleet.
type Layers struct {
	client *Client
	plan   *bring.Plan
}

// FindLayers adds to a definition its layers and the variables that go with them. It reads few files and sends none.
// Next give the spec's layers to Ship, which leaves them out of the code, and then call Send.
func (c *Client) FindLayers(ctx context.Context, def *pb.Definition, opts LayerOptions) (*Layers, error) {
	return c.findLayers(ctx, def, opts, false)
}

func (c *Client) findLayers(ctx context.Context, def *pb.Definition, opts LayerOptions, dryRun bool) (*Layers, error) {
	request := bring.Request{
		Dir: opts.Dir, Environment: opts.Environment, Data: opts.Data, Image: opts.Image, ImageSecret: opts.ImageSecret,
		EditableLimit: DefaultShipLimit, DryRun: dryRun,
	}
	if opts.Ship != "" {
		request.Workdir = workdir(opts.Ship)
	}
	plan, err := bring.NewPlan(ctx, c.In(cmp.Or(def.GetProgram().GetKeyspace(), c.keyspace)).fleet(), def, request)
	if err != nil {
		return nil, err
	}
	return &Layers{c, plan}, nil
}

func (c *Client) fleet() bring.Fleet {
	store := c.holder(fleet.Store, c.keyspace, "")
	return bring.Fleet{Store: store, Home: c.home, Status: c.Status, DataSets: c.DataSets, Run: c.runInto}
}

// Send reads what has changed since the last time, stores what the store lacks, and completes the definition.
// A layer for which the store has no room gets a ServedBy, and needs Serve. progress is as in ShipOptions, or nil.
func (l *Layers) Send(ctx context.Context, progress func(sending bool, done, total uint64)) error {
	defer l.report(progress)()
	err := l.plan.Send(ctx)
	if bus.Transient(err) {
		return l.client.explain(ctx, fleet.Store, err)
	}
	return err
}

func (l *Layers) report(progress func(sending bool, done, total uint64)) (stop func()) {
	read, sent := &l.plan.Read, &l.plan.Sent
	return ShipOptions{Progress: progress}.report(func() (bool, uint64, uint64) {
		if sent.Done.Load() < sent.Total.Load() {
			return true, sent.Done.Load(), sent.Total.Load()
		}
		return false, read.Done.Load(), read.Total.Load()
	})
}

// SentBytes leaves out what the store already had.
func (l *Layers) SentBytes() uint64 { return l.plan.Sent.Done.Load() }

// Warnings tell of what will not be on a member as it is here. Both FindLayers and Send add to them.
func (l *Layers) Warnings() []string { return l.plan.Warnings }

// Serve supplies members with the layers that are not in the store, until ctx ends. With none, it returns at once.
// It fails if a member asks for a file that has changed since Send.
func (l *Layers) Serve(ctx context.Context) error { return l.plan.Serve(ctx) }

// ResumeLayers finds again, for Serve, the data that this user served for a spec. It must not have changed.
func (c *Client) ResumeLayers(ctx context.Context, spec *pb.Spec) (*Layers, error) {
	plan, err := bring.Resume(ctx, c.fleet(), spec)
	if err != nil {
		return nil, err
	}
	return &Layers{c, plan}, nil
}

// runInto runs a task of one subtask for the sake of its files, and leaves no trace of it but in history.
func (c *Client) runInto(ctx context.Context, task *pb.Definition, dir string) error {
	reply, err := c.Apply(context.WithoutCancel(ctx), []*pb.Definition{task}, ApplyOptions{})
	if err != nil {
		return err
	}
	name, said := reply.GetEffects()[0].GetName(), ""
	defer func() { _, _ = c.Delete(context.WithoutCancel(ctx), name) }() // It goes by itself in time.
	ended, err := c.Watch(ctx, name, WatchOptions{Output: func(p *pb.LogPiece) error {
		said = fmt.Sprintf("%.1000s", said+string(p.GetData()))
		return nil
	}})
	if err != nil {
		return err
	}
	if ended.GetState() != fleet.Word(fleet.Succeed) {
		said = strings.TrimPrefix(strings.TrimSpace(said), "sublet: ")
		return errors.New(cmp.Or(said, ended.GetSummary().GetError().GetText(), name+" was cancelled"))
	}
	results, err := c.Results(ctx, name)
	if err != nil || len(results) == 0 {
		return cmp.Or(err, os.ErrNotExist)
	}
	_, err = c.fetchStored(ctx, results[0].GetOutput(), content.Delivery{Dir: filepath.Clean(dir)}, nil)
	return err
}

// DataSets lists the keyspace's named data.
func (c *Client) DataSets(ctx context.Context) ([]*pb.DataSet, error) {
	list, err := call(ctx, c, bus.DataSets, &pb.ListRequest{Keyspace: c.keyspace}, &pb.DataSetList{})
	return list.GetDataSets(), err
}

// Pushed is a version of a data set.
type Pushed struct {
	// Effect names it as NAME@VERSION, and says whether it was created or is unchanged.
	*pb.Effect
	*Layers
	Layer *pb.Layer
}

// PushData stores a file or directory as the newest version of a data set. progress is as in ShipOptions, or nil.
func (c *Client) PushData(ctx context.Context, name, path string, progress func(sending bool, done, total uint64),
) (*Pushed, error) {
	if err := fleet.CheckName(name); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	plan, layer, err := bring.PlanData(c.fleet(), path)
	if err != nil {
		return nil, err
	}
	layers := &Layers{c, plan}
	if err := layers.Send(ctx, progress); err != nil {
		return nil, cmp.Or(errors.Unwrap(err), err)
	}
	if layer.GetServedBy() != "" {
		return nil, fleet.Refuse(fleet.Conflict, "keyspace %s has no room in the store for the %s of %s; "+
			"give its path to --data, which serves it from here, or have an admin raise the cap of the stream OBJ_%s",
			c.keyspace, units.Size(layer.GetBytes()), path, bus.BlobsBucket)
	}
	reply, err := c.write(ctx, bus.Data, &pb.DataRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Layer: layer})
	if err != nil {
		return nil, err
	}
	return &Pushed{reply.GetEffects()[0], layers, layer}, nil
}

// RemoveData removes NAME with all its versions, or NAME@VERSION. Work that already uses one keeps it.
func (c *Client) RemoveData(ctx context.Context, name string) (*pb.WriteReply, error) {
	name, version, err := bring.ParseDataSet(name)
	if err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	return c.write(ctx, bus.Data, &pb.DataRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Version: version})
}
