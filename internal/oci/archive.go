package oci

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

var errNoArchive = errors.New("it is neither an OCI layout nor what `docker save` writes")

// Open reads an OCI layout, as a directory or an archive, or what `docker save` wrote. An archive may be gzipped.
// scratch is an empty directory, which must stay for as long as the image is used.
func Open(source, architecture, scratch string) (*Image, error) {
	image, err := open(source, architecture, scratch)
	if err != nil {
		return nil, err
	}
	// This is the id that `docker images` shows. A manifest's digest would depend on how the layers are compressed.
	id, err := image.ConfigName()
	return &Image{image, source + "@" + id.String()}, err
}

func open(source, architecture, scratch string) (v1.Image, error) {
	if info, err := os.Stat(source); err != nil {
		return nil, err
	} else if info.IsDir() {
		return fromLayout(source, architecture)
	}
	opener := func() (io.ReadCloser, error) { return uncompressed(source) }
	if manifest, err := tarball.LoadManifest(opener); err == nil && len(manifest) > 1 {
		return nil, fmt.Errorf("it holds %d images; save only one", len(manifest))
	} else if err == nil {
		return tarball.Image(opener, nil)
	}
	archive, err := opener()
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	if err := unpackLayout(tar.NewReader(archive), scratch); err != nil {
		return nil, err
	}
	return fromLayout(scratch, architecture)
}

func uncompressed(source string) (io.ReadCloser, error) {
	f, err := os.Open(source)
	if err != nil {
		return nil, err
	}
	if inner, err := gzip.NewReader(bufio.NewReader(io.NewSectionReader(f, 0, maxBytes))); err == nil {
		return struct {
			io.Reader
			io.Closer
		}{inner, f}, nil
	}
	return f, nil
}

var layoutName = regexp.MustCompile(`^(index\.json|blobs/sha256/[0-9a-f]+)$`)

// unpackLayout writes only regular files, under names that a layout can have.
func unpackLayout(archive *tar.Reader, dir string) error {
	if err := os.MkdirAll(filepath.Join(dir, "blobs", "sha256"), 0o700); err != nil {
		return err
	}
	for total := int64(0); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return errNoArchive
		}
		if header.Typeflag != tar.TypeReg || !layoutName.MatchString(path.Clean(header.Name)) {
			continue
		}
		if total += min(header.Size, maxBytes+1); total > maxBytes {
			return errTooLarge
		}
		out, err := os.Create(filepath.Join(dir, header.Name))
		if err != nil {
			return err
		}
		_, err = io.Copy(out, archive)
		if err = errors.Join(err, out.Close()); err != nil {
			return err
		}
	}
}

func fromLayout(dir, architecture string) (v1.Image, error) {
	index, err := layout.ImageIndexFromPath(dir)
	if err != nil {
		return nil, errNoArchive
	}
	// The index of one image's platforms is often listed in the layout's own.
	for range 4 {
		listed, err := index.IndexManifest()
		if err != nil {
			return nil, err
		}
		var fitting []v1.Descriptor
		for _, d := range listed.Manifests {
			if d.Platform == nil || len(listed.Manifests) == 1 || d.Platform.Architecture == architecture {
				fitting = append(fitting, d)
			}
		}
		if len(fitting) != 1 {
			return nil, fmt.Errorf("it holds %d images for %s; save exactly one", len(fitting), architecture)
		}
		if !fitting[0].MediaType.IsIndex() {
			return index.Image(fitting[0].Digest)
		}
		if index, err = index.ImageIndex(fitting[0].Digest); err != nil {
			return nil, err
		}
	}
	return nil, errNoArchive
}
