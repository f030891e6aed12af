package backup

import (
	"archive/zip"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/stores"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const maxHomeFileBytes = 16 << 20

// homeFiles are kept besides the keys.
var homeFiles = []string{"server.json", "up.members"}

// File is a backup that has been opened.
type File struct {
	*zip.ReadCloser
	Manifest Manifest
}

// Open refuses what is no backup, or one of a later release.
func Open(path string) (*File, error) {
	archive, err := zip.OpenReader(path)
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return nil, err
	}
	f := &File{ReadCloser: archive}
	if err == nil {
		if err = f.decode(manifestFile, &f.Manifest); err == nil && f.Manifest.Format > 0 && f.Manifest.Format <= Format {
			return f, nil
		}
		_ = archive.Close() // It was only read.
	}
	if f.Manifest.Format > Format {
		return nil, fmt.Errorf("%s has format %d and this release reads %d; upgrade sublet", path, f.Manifest.Format, Format)
	}
	return nil, fmt.Errorf("%s is no backup, or has been cut short; give a file that `sublet backup` wrote", path)
}

func (f *File) read(name string, use func(io.Reader) error) error {
	file, err := f.Open(name)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // It was only read.
	if err := use(file); err != nil {
		return err
	}
	// The checksum is compared at the end.
	_, err = io.Copy(io.Discard, file)
	return err
}

func (f *File) decode(name string, into any) error {
	return f.read(name, func(r io.Reader) error { return json.NewDecoder(r).Decode(into) })
}

// Unpack writes the keys and records to an empty home.
func (f *File) Unpack(h home.Home) error {
	if err := os.MkdirAll(h.Auth(""), 0o700); err != nil {
		return err
	}
	for _, file := range f.File {
		name, ours := strings.CutPrefix(file.Name, "home/")
		if !ours || !filepath.IsLocal(name) {
			continue
		}
		err := f.read(file.Name, func(r io.Reader) error {
			data, err := io.ReadAll(io.LimitReader(r, maxHomeFileBytes))
			return cmp.Or(err, home.WriteFile(filepath.Join(string(h), name), data))
		})
		if err != nil {
			return fmt.Errorf("%s: %w", file.Name, err)
		}
	}
	return nil
}

// Fill makes the stores on an empty bus of one server, and has the next leader begin a new incarnation.
// That leader revokes whoever has one of the revoked keys.
func (f *File) Fill(ctx context.Context, js jetstream.JetStream, revoked []string) error {
	for _, s := range f.Manifest.Stores {
		s.Config.Replicas, s.Config.Placement = 1, nil
		if err := f.fill(ctx, js, s); err != nil {
			return fmt.Errorf("%s: %w", s.Config.Name, err)
		}
	}
	return markRestored(ctx, js, revoked)
}

func (f *File) fill(ctx context.Context, js jetstream.JetStream, s Store) error {
	if s.State != nil {
		return f.read(s.path("snapshot"),
			func(r io.Reader) error { return stores.Restore(ctx, js.Conn(), s.Config, s.State, r) })
	}
	if _, err := js.CreateStream(ctx, s.Config); err != nil {
		return err
	}
	if name, is := s.objects(); is {
		return f.fillObjects(ctx, js, s, name)
	}
	name, _ := s.bucket()
	bucket, err := js.KeyValue(ctx, name)
	if err != nil {
		return err
	}
	return f.read(s.path("entries"), func(r io.Reader) error {
		for entries := json.NewDecoder(r); entries.More(); {
			var e entry
			if err := entries.Decode(&e); err != nil {
				return err
			}
			if _, err := bucket.Put(ctx, e.Key, e.Value); err != nil {
				return err
			}
		}
		return nil
	})
}

func (f *File) fillObjects(ctx context.Context, js jetstream.JetStream, s Store, name string) error {
	objects, err := js.ObjectStore(ctx, name)
	if err != nil {
		return err
	}
	for _, file := range f.File {
		path, isMeta := strings.CutSuffix(file.Name, metaSuffix)
		if !isMeta || !strings.HasPrefix(path, s.path("objects/")) {
			continue
		}
		var meta jetstream.ObjectMeta
		if err := f.decode(file.Name, &meta); err != nil {
			return err
		}
		if err := f.read(path, func(r io.Reader) error { _, err := objects.Put(ctx, meta, r); return err }); err != nil {
			return err
		}
	}
	return nil
}

func markRestored(ctx context.Context, js jetstream.JetStream, revoked []string) error {
	bucket, err := js.KeyValue(ctx, bus.FleetBucket)
	if err != nil {
		return err
	}
	stored, err := bucket.Get(ctx, fleet.HeadKey)
	head := &pb.Head{}
	if err == nil {
		err = bus.Decode(stored.Value(), head)
	}
	if err != nil {
		return err
	}
	if head.GetFormat() > fleet.Format {
		return fmt.Errorf("its fleet document has format %d and this release reads %d; upgrade sublet",
			head.GetFormat(), fleet.Format)
	}
	// The events were read after the document, and may have got ahead of it.
	last, err := lastEvent(ctx, js)
	if err != nil {
		return err
	}
	head.Events, head.Version = max(head.GetEvents(), last.GetNumber()), max(head.GetVersion(), last.GetVersion())
	head.Incarnation, head.Leader, head.Floor, head.Restored, head.RevokedKeys = "", "", 0, true, revoked
	data, err := bus.Encode(head)
	if err == nil {
		_, err = bucket.Put(ctx, fleet.HeadKey, data)
	}
	return err
}

func lastEvent(ctx context.Context, js jetstream.JetStream) (*pb.Event, error) {
	events, err := js.Stream(ctx, bus.EventsStream)
	if err != nil || events.CachedInfo().State.Msgs == 0 {
		return nil, err
	}
	msg, err := events.GetLastMsgForSubject(ctx, bus.Event(">"))
	if err != nil {
		return nil, err
	}
	last := &pb.Event{}
	return last, bus.Decode(msg.Data, last)
}
