// Package oci reads an image from a registry or an archive, and flattens it into a manifest.
//
// Nothing of an image is ever unpacked into a directory, so its names and links cannot lead anywhere on this machine.
package oci

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// ErrDenied means that a registry wants other credentials. Most say so too of an image that they do not have.
var ErrDenied = errors.New("the registry refuses access to it, or has no such image")

// Image is one of which only the description has been read.
type Image struct {
	image v1.Image
	// Pinned names exactly this image.
	Pinned string
}

// Config is what an image says about how it is run.
type Config struct {
	Architecture, WorkingDir string
	Env, Entrypoint, Cmd     []string
}

// Config refuses an image that is not for Linux.
func (i *Image) Config() (Config, error) {
	file, err := i.image.ConfigFile()
	if err != nil {
		return Config{}, explain(err)
	}
	if file.OS != "linux" && file.OS != "" {
		return Config{}, fmt.Errorf("it is an image for %.40s, and members run Linux", file.OS)
	}
	c := file.Config
	return Config{file.Architecture, c.WorkingDir, c.Env, c.Entrypoint, c.Cmd}, nil
}

// CheckReference says what is wrong with a registry's reference, and reports whether it names a digest.
func CheckReference(reference string) (pinned bool, err error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return false, fmt.Errorf("%.200q is neither a file nor a reference such as python:3.12", reference)
	}
	_, pinned = ref.(name.Digest)
	return pinned, nil
}

// Pull asks a registry what a reference stands for. login is USER:PASSWORD, or "" for what `docker login` has kept.
func Pull(ctx context.Context, reference, architecture, login string) (*Image, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return nil, err
	}
	credentials := remote.WithAuthFromKeychain(authn.DefaultKeychain)
	if user, password, ok := strings.Cut(login, ":"); ok {
		credentials = remote.WithAuth(&authn.Basic{Username: user, Password: password})
	} else if login != "" {
		return nil, errors.New("its secret must be USER:PASSWORD; set it again")
	}
	found, err := remote.Get(ref, credentials, remote.WithContext(ctx), remote.WithTransport(encrypted{}),
		remote.WithPlatform(v1.Platform{OS: "linux", Architecture: architecture}))
	if err != nil {
		return nil, explain(err)
	}
	image, err := found.Image()
	if err != nil {
		return nil, explain(err)
	}
	named, _, _ := strings.Cut(reference, "@")
	return &Image{image, named + "@" + found.Digest.String()}, nil
}

// Save writes the image as an OCI layout.
func (i *Image) Save(dir string) error {
	path, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	return explain(path.AppendImage(i.image))
}

// encrypted keeps to TLS except on loopback. The library would send a password in the clear to any private address.
type encrypted struct{}

func (encrypted) RoundTrip(req *http.Request) (*http.Response, error) {
	host := req.URL.Hostname()
	if address, _ := netip.ParseAddr(host); req.URL.Scheme != "https" && host != "localhost" && !address.IsLoopback() {
		return nil, errors.New("only a registry on this machine may do without TLS")
	}
	return remote.DefaultTransport.RoundTrip(req)
}

func explain(err error) error {
	refusal, ok := errors.AsType[*transport.Error](err)
	switch {
	case !ok:
		return err
	case refusal.StatusCode == http.StatusUnauthorized || refusal.StatusCode == http.StatusForbidden:
		return ErrDenied
	case refusal.StatusCode == http.StatusNotFound:
		return errors.New("the registry has no such image, or not all of it; check its name and tag")
	}
	return err
}
