package bring

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/index"
	"github.com/sublet/sublet/internal/oci"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// usualPath is what container engines give an image that sets none.
const usualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

var (
	archiveName = regexp.MustCompile(`^[./~]|\.(tar|tgz|tar\.gz)$`)
	// ofTheGuest matches what is sublet's to set, and names that are no variable's.
	ofTheGuest = regexp.MustCompile(`^(HOME|CUDA_VISIBLE_DEVICES|SUBLET_.*|\d.*|)$|\W`)
)

// knownImage is what a reference stood for when it was last flattened.
type knownImage struct {
	index.Summary
	oci.Config
	// Stamp tells an archive from an earlier one at its path.
	Pinned, Stamp string
}

func (p *Plan) addImage() error {
	origin := p.request.Image
	if origin == "" && p.request.ImageSecret != "" {
		return errors.New("is missing, and a secret is named for it")
	} else if origin == "" {
		return nil
	}
	if stampOf(p.path(origin)) != "" {
		// The digest is added once it is known.
		origin = p.path(origin) + "@"
	} else if archiveName.MatchString(origin) {
		return fmt.Errorf("there is no archive or OCI layout %s; check the path", p.path(origin))
	} else if _, err := oci.CheckReference(origin); err != nil {
		return err
	}
	layer := &pb.Layer{Kind: fleet.ImageLayer, Path: "/", Origin: origin}
	p.def.Spec.Layers = append(p.def.Spec.Layers, layer)
	p.items = append(p.items, &item{key: "image", layers: []*pb.Layer{layer}})
	return nil
}

// stampOf returns "" unless there is an archive or a layout at a path.
func stampOf(archive string) string {
	info, err := os.Stat(archive)
	if err == nil && info.IsDir() {
		info, err = os.Stat(filepath.Join(archive, "index.json"))
	}
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	return fmt.Sprint(content.IDOf(info), info.Size(), content.ChangedAt(info))
}

func (p *Plan) sendImage(ctx context.Context, it *item) error {
	layer := it.layers[0]
	layer.Origin = strings.TrimSuffix(layer.GetOrigin(), "@")
	status, err := p.fleet.Status(ctx)
	if err != nil {
		return err
	}
	reference, architecture := layer.GetOrigin(), append(status.GetArchitectures(), runtime.GOARCH)[0]
	file := filepath.Join(p.indexes(), "image-"+content.Sum([]byte(reference + " " + architecture)).String()[:32])
	var known knownImage
	if text, err := os.ReadFile(file); err == nil && json.Unmarshal(text, &known) == nil {
		if stored, err := p.stored(ctx, known.Manifest); err != nil {
			return err
		} else if !stored {
			known = knownImage{}
		}
	}
	if err := os.MkdirAll(p.indexes(), 0o700); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(p.indexes(), "scratch-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }() // It is trimmed with the indexes otherwise.
	image, err := p.openImage(ctx, reference, architecture, known, scratch)
	if errors.Is(err, oci.ErrDenied) {
		return fmt.Errorf("%w; check the name, and `docker login` "+
			"or keep USER:PASSWORD as a secret for --image-secret", err)
	}
	if err == nil && image != nil {
		if known, err = p.flatten(ctx, it, image, scratch); err == nil {
			text, _ := json.Marshal(known) // Strings and numbers always can be.
			err = index.Keep(file, text)
		}
	}
	if err != nil {
		return err
	}
	layer.Manifest, layer.Bytes, layer.Files = known.Manifest, known.Bytes, known.Files
	if err := p.runAs(known.Config, layer); err != nil {
		return err
	}
	layer.Origin, layer.Architecture = known.Pinned, known.Architecture
	return nil
}

// openImage returns nil if the reference still stands for the known image.
func (p *Plan) openImage(ctx context.Context, reference, architecture string, known knownImage, scratch string,
) (*oci.Image, error) {
	if filepath.IsAbs(reference) {
		if known.Stamp == stampOf(reference) {
			return nil, nil
		}
		return oci.Open(reference, architecture, scratch)
	}
	if pinned, _ := oci.CheckReference(reference); pinned && known.Pinned != "" {
		return nil, nil
	}
	if p.request.ImageSecret != "" {
		return p.pullOnMember(ctx, reference, architecture, known.Pinned, scratch)
	}
	image, err := oci.Pull(ctx, reference, architecture, "")
	if err != nil || image.Pinned == known.Pinned {
		return nil, err
	}
	return image, nil
}

func (p *Plan) flatten(ctx context.Context, it *item, image *oci.Image, scratch string) (known knownImage, err error) {
	if known.Pinned = image.Pinned; filepath.IsAbs(it.layers[0].GetOrigin()) {
		known.Stamp = stampOf(it.layers[0].GetOrigin())
	}
	if known.Config, err = image.Config(); err != nil {
		return known, err
	}
	flat, err := image.Flatten(ctx, scratch, &p.Read.Done)
	if err != nil {
		return known, err
	}
	// One that is served stays open for as long as anything refers to it.
	defer func() {
		if it.layers[0].GetServedBy() == "" {
			flat.Close()
		}
	}()
	known.Summary = index.Summary{
		Manifest: flat.ID(), Bytes: content.Bytes(flat.Manifest), Files: uint64(len(content.Files(flat.Manifest))),
	}
	if it.held, it.layers[0].Manifest = flat, flat.ID(); p.request.DryRun {
		return known, nil
	}
	return known, p.upload(ctx, it)
}

// runAs gives the work an image's variables, entry point and, if it has none of its own, its command.
func (p *Plan) runAs(config oci.Config, layer *pb.Layer) error {
	spec := p.def.GetSpec()
	// Of two settings the later counts.
	for _, pair := range slices.Backward(append([]string{"PATH=" + usualPath}, config.Env...)) {
		if name, value, _ := strings.Cut(pair, "="); !ofTheGuest.MatchString(name) {
			p.setVariable(name, value)
		}
	}
	startIn, entry := path.Join("/", config.WorkingDir), slices.Clone(config.Entrypoint)
	if len(entry) == 1 && entry[0] == "" {
		entry = nil
	}
	if len(entry) > 0 && strings.Contains(entry[0], "/") && !path.IsAbs(entry[0]) {
		entry[0] = path.Join(startIn, entry[0])
	}
	hasCommand := len(spec.GetCommand()) > 0 ||
		slices.ContainsFunc(p.def.GetRecipe().GetSteps(), func(s *pb.Step) bool { return len(s.GetCommand()) > 0 })
	if hasCommand {
		spec.EntryPoint = slices.Concat(entry, spec.GetEntryPoint())
	} else if spec.Command = slices.Concat(entry, config.Cmd); len(spec.GetCommand()) == 0 {
		return errors.New("it has no command of its own; give one")
	}
	// The image's own words may name files relative to its directory. The user's name those that were shipped.
	if startIn != "/" && (!hasCommand || len(entry) > 0 && cmp.Or(p.request.Workdir, spec.GetWorkdir()) == "") {
		layer.StartIn = startIn
	}
	return nil
}
