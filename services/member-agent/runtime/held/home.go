//go:build linux

package held

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/internal/content"
)

// A HOME belongs to all of a user's guests on one member, so it stays. Only the files that a process has open or mapped
// there go with it, and none of another guest's is ever replaced.

const (
	// Beyond maxHomeBytes they are left behind, and have to be on the target already.
	maxHomeBytes = 4 << 30
	maxVersions  = 4096
)

// Home is the directories that are a guest's HOME, as it sees them.
type Home struct {
	Dirs []string
	// Versions names a file that travels with the guest. It lists those of its files that it has left on other members.
	Versions string
}

// inUse lists the files that the processes in our PID namespace have open or mapped.
func (h Home) inUse() []string {
	paths := map[string]bool{}
	processes, _ := procfs.AllProcs() // Nothing works without /proc.
	for _, process := range processes {
		for _, target := range descriptors(process.PID) {
			paths[target] = true
		}
		mapped, _ := process.ProcMaps() // It is not the guest's.
		for _, m := range mapped {
			paths[m.Pathname] = true
		}
		if dir, err := process.Cwd(); err == nil {
			paths[dir] = true
		}
	}
	maps.DeleteFunc(paths, func(path string, _ bool) bool {
		return !slices.ContainsFunc(h.Dirs, func(dir string) bool { return strings.HasPrefix(path, dir+"/") })
	})
	return slices.Sorted(maps.Keys(paths))
}

// Pack writes the files that are in use to a new archive, unless there are none.
func (h Home) Pack(archive string) error {
	paths := h.inUse()
	if len(paths) == 0 {
		return nil
	}
	out, err := os.Create(archive)
	if err != nil {
		return err
	}
	w, left := tar.NewWriter(out), int64(maxHomeBytes)
	for _, path := range paths {
		// CRIU itself carries one that has been deleted.
		info, errGone := os.Lstat(path)
		if errGone == nil && (info.IsDir() || info.Mode().IsRegular() && info.Size() <= left) {
			left, err = left-info.Size(), cmp.Or(err, pack(w, path, info))
		}
	}
	if err = cmp.Or(err, w.Close(), out.Close()); err != nil {
		return fmt.Errorf("its files in HOME could not be copied: %w", err)
	}
	return nil
}

func pack(w *tar.Writer, path string, info fs.FileInfo) error {
	header := &tar.Header{Name: path, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	if info.IsDir() {
		header.Typeflag = tar.TypeDir
		return w.WriteHeader(header)
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	header.Size = info.Size()
	if err = w.WriteHeader(header); err == nil {
		_, err = io.CopyN(w, f, info.Size())
	}
	return err
}

// Unpack does nothing if there is no archive.
func (h Home) Unpack(archive string) error {
	in, err := os.Open(archive)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer in.Close()
	listed, _ := os.ReadFile(h.Versions) // It has left none yet.
	versions := strings.Fields(string(listed))
	for r := tar.NewReader(in); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return os.WriteFile(h.Versions, []byte(strings.Join(versions[max(len(versions)-maxVersions, 0):], "\n")), 0o600)
		}
		if err == nil {
			err = unpack(r, header, versions)
		}
		if err != nil {
			return err
		}
		if version := versionOf(header.Name, header.FileInfo()); !slices.Contains(versions, version) {
			versions = append(versions, version)
		}
	}
}

func versionOf(path string, info fs.FileInfo) string {
	return content.Sum(fmt.Appendln(nil, path, info.Size(), info.ModTime().UnixNano())).String()[:16]
}

// unpack replaces only a file that loses nothing by it: one that the process has left here, or that the new extends.
func unpack(r io.Reader, header *tar.Header, left []string) error {
	path, info := header.Name, header.FileInfo()
	if info.IsDir() {
		return os.MkdirAll(path, info.Mode().Perm())
	}
	here, errMissing := os.Lstat(path)
	if errMissing == nil && versionOf(path, here) == versionOf(path, info) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".sublet-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(f.Name()) }() // It has been renamed.
	_, err = io.Copy(f, r)
	err = cmp.Or(err, f.Chmod(info.Mode().Perm()), f.Close(), os.Chtimes(f.Name(), info.ModTime(), info.ModTime()))
	switch {
	case err != nil:
		return err
	case errMissing != nil || slices.Contains(left, versionOf(path, here)):
	case !here.Mode().IsRegular() || !beginsWith(f.Name(), path):
		return fmt.Errorf("it has %.200s open, and its user has another file of that name here", path)
	case here.Size() == info.Size():
		return nil // Another guest may have it locked.
	}
	return os.Rename(f.Name(), path)
}

// beginsWith reports whether one file begins with all of another.
func beginsWith(path, prefix string) bool {
	long, errLong := os.Open(path)
	if errLong != nil {
		return false
	}
	defer long.Close()
	short, errShort := os.Open(prefix)
	if errShort != nil {
		return false
	}
	defer short.Close()
	for a, b := make([]byte, 1<<20), make([]byte, 1<<20); errLong == nil && errShort == nil; {
		var n int
		n, errShort = io.ReadFull(short, a)
		if _, errLong = io.ReadFull(long, b[:n]); !bytes.Equal(a[:n], b[:n]) {
			return false
		}
	}
	return errLong == nil && (errors.Is(errShort, io.EOF) || errors.Is(errShort, io.ErrUnexpectedEOF))
}
