package bring

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/index"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// addData reads PATH[:AT] or NAME[@VERSION][:AT]. What is on this machine goes before a data set of the same name.
func (p *Plan) addData(ctx context.Context, text string) error {
	what, at := text, ""
	if _, err := os.Stat(p.path(text)); err != nil && strings.Contains(text, ":") {
		i := strings.LastIndexByte(text, ':')
		if what, at = text[:i], text[i+1:]; at == "" || at == "ro" || at == "rw" {
			return fmt.Errorf("in %.200q, what follows the colon must be where guests see it; "+
				"data is always read-only", text)
		}
	}
	if what == "" {
		return errors.New("it is empty; name a file, a directory or a data set")
	}
	it, layer, err := dataAt(p.path(what))
	paths, relative := p.places(p.path(what)), !filepath.IsAbs(what) && what[0] != '~'
	if _, _, errName := ParseDataSet(what); errors.Is(err, fs.ErrNotExist) && errName == nil {
		layer, err = p.dataSet(ctx, what)
		paths, relative = []string{layer.GetPath()}, false
	}
	if err != nil {
		return err
	}
	if at != "" {
		paths, relative = []string{p.path(at)}, !filepath.IsAbs(at) && at[0] != '~'
	}
	// Work that ships nothing would otherwise start elsewhere, and not find it by that name.
	if relative && p.request.Workdir == "" && p.def.GetPool() == nil {
		p.def.Spec.Workdir = p.request.Dir
	}
	layers, err := p.show(layer, paths...)
	if err != nil {
		return fmt.Errorf("%s: %w; name what is inside it, or another place as in %[1]s:/data", what, err)
	}
	if it != nil && len(layers) > 0 {
		it.layers, p.items = layers, append(p.items, it)
	}
	return nil
}

func dataAt(path string) (*item, *pb.Layer, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, missingError(path)
	} else if err != nil {
		return nil, nil, err
	}
	if holdsKeys(path) {
		return nil, nil, fmt.Errorf("%s holds all of your home directory, with its keys; name the data inside it", path)
	}
	layer, part := &pb.Layer{Kind: fleet.DataLayer, Origin: path}, index.Part{From: path, Follow: index.AnyFile}
	if !info.IsDir() {
		layer.File, part.At = filepath.Base(path), filepath.Base(path)
	}
	return &item{key: "data", source: index.Source{Parts: []index.Part{part}}}, layer, nil
}

type missingError string

func (e missingError) Error() string { return "there is no " + string(e) + "; check the path" }
func (missingError) Unwrap() error   { return fs.ErrNotExist }

// ParseDataSet reads NAME or NAME@VERSION. The version is zero if there is none.
func ParseDataSet(text string) (name string, version uint32, err error) {
	name, number, versioned := strings.Cut(text, "@")
	parsed, err := strconv.ParseUint(number, 10, 32)
	if versioned && (err != nil || parsed == 0) {
		return "", 0, fmt.Errorf("%.80q is not a version; write one such as %.63s@2", number, name)
	}
	return name, uint32(parsed), fleet.CheckName(name)
}

func (p *Plan) dataSet(ctx context.Context, text string) (*pb.Layer, error) {
	name, number, _ := ParseDataSet(text) // The caller has checked it.
	sets, err := p.fleet.DataSets(ctx)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, set := range sets {
		if names = append(names, set.GetName()); set.GetName() != name {
			continue
		}
		for _, version := range slices.Backward(set.GetVersions()) {
			if number == 0 || number == version.GetNumber() {
				layer := proto.CloneOf(version.GetLayer())
				layer.DataSet, layer.Version = name, version.GetNumber()
				return layer, nil
			}
		}
		return nil, fmt.Errorf("%s has no version %d; `sublet data ls` lists those that it has", name, number)
	}
	advice := "check the path, or see `sublet data ls`"
	if near := suggest.Nearest(name, names); near != "" {
		advice = fmt.Sprintf("did you mean %q?", near)
	}
	return nil, fmt.Errorf("there is no file, directory or data set %q; %s", text, advice)
}

// PlanData plans a layer of data by itself: to be pushed, or to be served again.
func PlanData(f Fleet, path string) (*Plan, *pb.Layer, error) {
	here, err := os.Getwd()
	if err != nil {
		return nil, nil, err
	}
	p := &Plan{fleet: f, request: Request{Dir: home.Resolve(here)}}
	it, layer, err := dataAt(p.path(path))
	if err != nil {
		return nil, nil, err
	}
	layer.Path, it.layers, it.source.Without = p.path(path), []*pb.Layer{layer}, f.Home.Private()
	p.items = []*item{it}
	return p, layer, nil
}
