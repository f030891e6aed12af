// Package shipping ships a directory for a command, and tells the user how that goes.
package shipping

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Here ships the current directory, with a progress bar.
func Here(ctx context.Context, s *cli.Session, opts client.ShipOptions) (*client.Shipment, error) {
	if err := checkShippable(); err != nil {
		return nil, err
	}
	bar := NewBar(s.Printer)
	defer bar.Clear()
	opts.Progress = bar.Draw
	shipment, err := s.Ship(ctx, ".", opts)
	if err != nil {
		return nil, fmt.Errorf("cannot ship this directory: %w", err)
	}
	return shipment, nil
}

// checkShippable keeps a whole home directory, with its keys, off other people's machines.
func checkShippable() error {
	here, err := os.Stat(".")
	if err != nil {
		return err
	}
	home, _ := os.UserHomeDir() // Then it is not this one.
	if _, err := os.Stat(filepath.Join(home, ".ssh")); err != nil {
		home = ""
	}
	for _, dir := range []string{home, "/"} {
		if info, err := os.Stat(dir); err == nil && os.SameFile(here, info) {
			return fmt.Errorf("this would ship all of %s, its keys included; go to the project's own directory", dir)
		}
	}
	return nil
}

// Describe says how much was shipped, and what was left out.
func Describe(s *client.Shipment, dryRun bool) string {
	text := "ships " + units.Count(s.Files, "file") + " of " + units.Size(s.Bytes)
	if !dryRun {
		text += ", " + units.Size(s.SentBytes) + " sent"
	}
	if len(s.Skipped) > 0 {
		text += ", without " + cli.Some(s.Skipped)
	}
	return text
}

// NameOf says which layer is meant.
func NameOf(layer *pb.Layer) string {
	switch {
	case layer.GetKind() == fleet.ImageLayer:
		name, _, _ := strings.Cut(layer.GetOrigin(), "@sha256:")
		return "the image " + name
	case layer.GetDataSet() != "":
		return fmt.Sprintf("%s@%d at %s", layer.GetDataSet(), layer.GetVersion(), layer.GetPath())
	}
	return layer.GetPath()
}

// DescribeLayers says what comes along besides the code, or returns "" if nothing does.
func DescribeLayers(spec *pb.Spec, layers *client.Layers, dryRun bool) string {
	var names []string
	told := fleet.Set{}
	for _, layer := range spec.GetLayers() {
		// What was named by way of a link is shown at two paths.
		if same := layer.GetManifest() + layer.GetOrigin() + layer.GetDataSet(); !told.Has(same) {
			told.Add(same)
			names = append(names, fmt.Sprintf("%s (%s)", NameOf(layer), units.Size(layer.GetBytes())))
		}
	}
	switch {
	case len(names) == 0:
		return ""
	case dryRun:
		return "takes along " + cli.Some(names)
	}
	return "takes along " + cli.Some(names) + ", " + units.Size(layers.SentBytes()) + " sent"
}

// Warn names what may not be on a member as it is here.
func Warn(p cli.Printer, s *client.Shipment) {
	if len(s.Outward) > 0 {
		p.Remark("sublet: warning: a link that leads out of the directory is shipped without what it leads to, "+
			"and may dangle on a member: %s", cli.Some(cli.Map(s.Outward, func(name string) string {
			to, _ := os.Readlink(filepath.Join(s.Dir, name)) // Its name is enough.
			return name + " -> " + to
		})))
	}
	if s.GitErr != nil {
		p.Remark("sublet: warning: cannot ask git what it tracks, so all that .gitignore names is left out: %v", s.GitErr)
	}
}

// LimitFlag adds --ship-limit.
func LimitFlag(set *pflag.FlagSet, into *uint64) {
	cli.ParsedFlag(set, into, "ship-limit", units.ParseSize,
		"ship a directory of up to this `SIZE` (default "+units.Size(client.DefaultShipLimit)+")")
}
