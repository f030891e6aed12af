package backup

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/stores"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	silenceWithin = time.Minute
	maxRounds     = 20
)

type writer struct {
	*zip.Writer
	js       jetstream.JetStream
	manifest Manifest
}

// Write takes a backup of the fleet whose own home this is.
func Write(ctx context.Context, to io.Writer, h home.Home, js jetstream.JetStream, release string) (Manifest, error) {
	w := &writer{
		zip.NewWriter(to), js, Manifest{Format: Format, Release: release, TakenAt: time.Now().UTC().Truncate(time.Second)},
	}
	streams, err := bus.Streams(ctx, js)
	if err != nil {
		return Manifest{}, fmt.Errorf("listing the stores: %w", err)
	}
	for _, info := range streams {
		// Samples are old within the hour.
		if info.Config.Name != bus.SamplesStream {
			w.manifest.Stores = append(w.manifest.Stores, Store{Config: info.Config})
		}
	}
	slices.SortFunc(w.manifest.Stores, func(a, b Store) int {
		return cmp.Or(cmp.Compare(readOrder(a), readOrder(b)), cmp.Compare(a.Config.Name, b.Config.Name))
	})
	for i := range w.manifest.Stores {
		if err := w.store(ctx, &w.manifest.Stores[i]); err != nil {
			return Manifest{}, fmt.Errorf("reading %s: %w", w.manifest.Stores[i].Config.Name, err)
		}
	}
	if err := cmp.Or(w.home(h), w.json(manifestFile, w.manifest)); err != nil {
		return Manifest{}, err
	}
	return w.manifest, w.Close()
}

// readOrder has each store read after those that refer to it, so that nothing refers to what is not there.
func readOrder(s Store) int {
	_, isBucket := s.bucket()
	_, isObjects := s.objects()
	return slices.Index([]bool{
		isBucket && s.Config.Name != bus.FleetStream, isBucket, s.Config.Name == bus.EventsStream, !isObjects, true,
	}, true)
}

func (w *writer) create(name string, method uint16) (io.Writer, error) {
	header := &zip.FileHeader{Name: name, Method: method, Modified: w.manifest.TakenAt}
	header.SetMode(0o600)
	return w.CreateHeader(header)
}

func (w *writer) copy(name string, from io.Reader) error {
	file, err := w.create(name, zip.Store)
	if err == nil {
		_, err = io.Copy(file, from)
	}
	return err
}

func (w *writer) json(name string, values ...any) error {
	file, err := w.create(name, zip.Deflate)
	for i := 0; i < len(values) && err == nil; i++ {
		err = json.NewEncoder(file).Encode(values[i])
	}
	return err
}

func (w *writer) home(h home.Home) error {
	keys, err := os.ReadDir(h.Auth(""))
	if err != nil {
		return err
	}
	names := slices.Clone(homeFiles)
	for _, key := range keys {
		if key.Type().IsRegular() {
			names = append(names, "auth/"+key.Name())
		}
	}
	for _, name := range names {
		file, err := os.Open(filepath.Join(string(h), name))
		if err == nil {
			err = errors.Join(w.copy("home/"+name, file), file.Close())
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (w *writer) store(ctx context.Context, s *Store) error {
	if name, is := s.bucket(); is {
		return w.bucket(ctx, *s, name)
	}
	if name, is := s.objects(); is {
		return w.objects(ctx, *s, name)
	}
	snapshot, err := stores.OpenSnapshot(ctx, w.js.Conn(), s.Config.Name)
	if err != nil {
		return err
	}
	defer snapshot.Close()
	s.State = snapshot.State
	return w.copy(s.path("snapshot"), snapshot)
}

func (w *writer) bucket(ctx context.Context, s Store, name string) error {
	latest, err := follow(ctx, w.js, name)
	if err != nil {
		return err
	}
	head := &pb.Head{}
	if name == bus.FleetBucket {
		if err := bus.Decode(latest[fleet.HeadKey].Value(), head); err != nil {
			return err
		}
		w.manifest.Version = head.GetVersion()
	}
	var entries []any
	for _, key := range slices.Sorted(maps.Keys(latest)) {
		if e := latest[key]; e.Operation() == jetstream.KeyValuePut && e.Revision() >= head.GetFloor() {
			entries = append(entries, entry{key, e.Value()})
		}
	}
	return w.json(s.path("entries"), entries...)
}

// follow reads a bucket until it has caught up, which makes what it has read that of one moment.
// For the document, that must be the end of a commit.
func follow(ctx context.Context, js jetstream.JetStream, name string) (map[string]jetstream.KeyValueEntry, error) {
	bucket, err := js.KeyValue(ctx, name)
	if err != nil {
		return nil, err
	}
	watcher, err := bucket.WatchAll(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = watcher.Stop() }() // The server drops an abandoned watcher by itself.
	latest := map[string]jetstream.KeyValueEntry{}
	for {
		select {
		case e, open := <-watcher.Updates():
			switch {
			case !open:
				return nil, cmp.Or(ctx.Err(), errors.New("the bus has gone"))
			case e == nil && len(latest) == 0 && name == bus.FleetBucket:
				return nil, errors.New("no leader has run yet, so there is nothing to back up")
			case e == nil && len(latest) == 0:
				return latest, nil
			case e != nil:
				if latest[e.Key()] = e; e.Delta() == 0 && (name != bus.FleetBucket || e.Key() == fleet.HeadKey) {
					return latest, nil
				}
			}
		case <-time.After(silenceWithin):
			return nil, errors.New("the bus has stopped sending it")
		}
	}
}

// objects goes round again if one has gone meanwhile, since what was still needed of it is then in a new one.
func (w *writer) objects(ctx context.Context, s Store, name string) error {
	objects, err := w.js.ObjectStore(ctx, name)
	if err != nil {
		return err
	}
	copied := fleet.Set{}
	for range maxRounds {
		infos, err := objects.List(ctx)
		if err != nil && !errors.Is(err, jetstream.ErrNoObjectsFound) {
			return err
		}
		whole := true
		for _, info := range slices.DeleteFunc(infos,
			func(info *jetstream.ObjectInfo) bool { return copied.Has(info.Name) }) {
			err := w.object(ctx, objects, s.path(fmt.Sprint("objects/", len(copied))), info)
			if errors.Is(err, jetstream.ErrObjectNotFound) {
				whole = false
			} else if copied.Add(info.Name); err != nil {
				return fmt.Errorf("%s: %w", info.Name, err)
			}
		}
		if whole {
			return nil
		}
	}
	return errors.New("it keeps being repacked; try again later")
}

func (w *writer) object(
	ctx context.Context, objects jetstream.ObjectStore, path string, info *jetstream.ObjectInfo,
) error {
	reading, cancel := context.WithTimeout(ctx, silenceWithin)
	defer cancel()
	// Packs are small, and an entry cannot be taken back once it is begun.
	body, err := objects.GetBytes(reading, info.Name)
	if err != nil {
		// One that is deleted while it is read just stops coming.
		_, errNow := objects.GetInfo(ctx, info.Name)
		return cmp.Or(errNow, err)
	}
	return cmp.Or(w.json(path+metaSuffix, info.ObjectMeta), w.copy(path, bytes.NewReader(body)))
}
