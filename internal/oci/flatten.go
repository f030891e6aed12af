package oci

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxBytes bounds what a small download can unpack to.
const maxBytes = 256 << 30

var errTooLarge = fmt.Errorf("it unpacks to more than %s", units.Size(maxBytes))

// Flat is an image's files. Their chunks lie in a nameless file until Close.
type Flat struct {
	Manifest *pb.Manifest
	encoded  *content.Encoded

	spool  *os.File
	places map[content.Hash][2]int64
	// end is the size of the spool, and unpacked that of all files, including those that were the same as others.
	end, unpacked int64
}

// Flatten fetches the image's layers, checks them and lays them over each other. It adds what it unpacks to progress.
func (i *Image) Flatten(ctx context.Context, scratch string, progress *atomic.Uint64) (_ *Flat, err error) {
	layers, errLayers := i.image.Layers()
	config, errConfig := i.image.ConfigFile()
	if err := errors.Join(errLayers, errConfig); err != nil {
		return nil, explain(err)
	}
	if len(layers) != len(config.RootFS.DiffIDs) {
		return nil, errors.New("its layers are not those that its configuration lists; build or save it again")
	}
	f := &Flat{places: map[content.Hash][2]int64{}}
	if f.spool, err = os.CreateTemp(scratch, "chunks"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			f.Close()
		}
	}()
	if err := os.Remove(f.spool.Name()); err != nil {
		return nil, err
	}
	files := newTree()
	for n, layer := range layers {
		files.layer++
		if err := f.unpack(ctx, layer, config.RootFS.DiffIDs[n], files, progress); err != nil {
			return nil, fmt.Errorf("its layer %d of %d: %w", n+1, len(layers), explain(err))
		}
	}
	if f.Manifest, err = files.manifest(content.MaxManifestBytes); err != nil {
		return nil, err
	}
	if err := content.Check(f.Manifest); err != nil {
		return nil, err
	}
	f.encoded, err = content.Encode(f.Manifest)
	return f, err
}

func (f *Flat) unpack(ctx context.Context, layer v1.Layer, want v1.Hash, files *tree, progress *atomic.Uint64) error {
	stream, err := layer.Uncompressed()
	if err != nil {
		return err
	}
	defer stream.Close()
	sum := sha256.New()
	whole := bufio.NewReaderSize(io.TeeReader(io.LimitReader(stream, maxBytes), sum), 256<<10)
	for archive := tar.NewReader(whole); ctx.Err() == nil; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		e, err := files.add(header)
		if err != nil {
			return fmt.Errorf("%.200q %w", header.Name, err)
		}
		if e == nil {
			continue
		}
		if f.unpacked += min(e.GetSize(), maxBytes+1); f.unpacked > maxBytes {
			return errTooLarge
		}
		err = content.Split(archive, 0, e.GetSize(), func(chunk *pb.Chunk, data []byte) error {
			e.Chunks = append(e.Chunks, chunk)
			progress.Add(uint64(len(data)))
			return errors.Join(f.keep(content.HashOf(chunk.GetHash()), data), ctx.Err())
		})
		if err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if _, err := io.Copy(io.Discard, whole); err != nil {
		return err
	}
	if fmt.Sprintf("sha256:%x", sum.Sum(nil)) != want.String() {
		return errors.New("it does not match its digest; fetch or save the image again")
	}
	return nil
}

func (f *Flat) keep(hash content.Hash, data []byte) error {
	if _, ok := f.places[hash]; ok {
		return nil
	}
	_, err := f.spool.Write(data)
	f.places[hash], f.end = [2]int64{f.end, int64(len(data))}, f.end+int64(len(data))
	return err
}

// ID is the manifest's.
func (f *Flat) ID() string { return f.encoded.ID }

// Chunks lists all that the image is made of, its manifest's own chunks included.
func (f *Flat) Chunks() ([]*pb.Chunk, error) {
	return append(content.Chunks(f.Manifest), f.encoded.Chunks...), nil
}

// Read returns a chunk, or nil. It may be called concurrently.
func (f *Flat) Read(hash content.Hash) []byte {
	at, ok := f.places[hash]
	if !ok {
		return f.encoded.Read(hash)
	}
	data := make([]byte, at[1])
	if _, err := f.spool.ReadAt(data, at[0]); err != nil {
		return nil
	}
	return data
}

// Close frees the disk that its chunks take.
func (f *Flat) Close() { f.spool.Close() }
