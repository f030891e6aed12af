//go:build linux

package held

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/core/fleet"
)

// Unpack brings the files of an archive into this member's HOME. It does nothing if there is no archive.
func (h Home) Unpack(archive string) error {
	in, err := os.Open(archive)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer in.Close()
	versions := h.versions()
	left := fleet.SetOf(versions)
	for r := tar.NewReader(in); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			latest := versions[max(len(versions)-maxVersions, 0):]
			return os.WriteFile(h.Versions, []byte(strings.Join(latest, "\x00")), 0o600)
		}
		if err == nil {
			err = unpack(r, header, left)
		}
		if err != nil {
			return err
		}
		if version := versionOf(header.Name, header.FileInfo()); header.Typeflag != removed && !left.Has(version) {
			versions = append(versions, version)
		}
		// The file that stands here may be another than the one that came.
		if here, err := os.Lstat(header.Name); err == nil && header.PAXRecords[unchangedRecord] != "" {
			if version := unchangedRecord + versionOf(header.Name, here); !left.Has(version) {
				versions = append(versions, version)
			}
		}
	}
}

func (h Home) versions() []string {
	listed, _ := os.ReadFile(h.Versions) // It has left none yet.
	return strings.FieldsFunc(string(listed), func(r rune) bool { return r == 0 })
}

// versionOf ends with the path, after a space. Directories of one name are all alike, and so are links.
func versionOf(path string, info fs.FileInfo) string {
	if !info.Mode().IsRegular() {
		return fmt.Sprint(info.Mode().Type(), " ", path)
	}
	return fmt.Sprintf("%x,%x %s", info.Size(), info.ModTime().UnixNano(), path)
}

func unpack(r io.Reader, header *tar.Header, left fleet.Set) error {
	path, info := header.Name, header.FileInfo()
	here, errMissing := os.Lstat(path)
	ours := errMissing == nil && left.Has(versionOf(path, here))
	switch {
	case header.Typeflag == removed:
		if ours {
			_ = os.Remove(path) // It is a directory that other guests have filled.
		}
		return nil
	case info.IsDir():
		// Its files have yet to be put into it.
		return cmp.Or(os.MkdirAll(path, info.Mode().Perm()|0o700), markUsed(path))
	case errMissing != nil:
	case here.Mode().IsRegular() && versionOf(path, here) == versionOf(path, info):
		return markUsed(path)
	case header.PAXRecords[closedRecord] != "":
		if stands(path, here, header.ModTime, ours) {
			return markUsed(path)
		}
		ours = true
	}
	draft, err := writeBeside(r, header)
	defer func() { _ = os.Remove(draft) }() // It has been renamed.
	// For a file that is open, only one that loses nothing by it makes way: its own, or one that it extends.
	switch {
	case err != nil:
		return err
	case errMissing != nil || ours:
	case !here.Mode().IsRegular() || !beginsWith(draft, path):
		return fmt.Errorf("it has %.200s open, and its user has another file of that name here", path)
	case here.Size() == info.Size():
		return markUsed(path) // Another guest may have it locked.
	}
	return os.Rename(draft, path)
}

// stands reports whether a file is kept in place of another of its name, which the guest has closed. The later of two
// writes stands, as it would have if both guests had run here.
func stands(path string, here fs.FileInfo, other time.Time, ours bool) bool {
	// Some caches are read-only, since a name there always has the same content.
	if here.IsDir() || unix.Access(filepath.Dir(path), unix.W_OK) != nil {
		return true
	}
	later := !here.ModTime().Before(other)
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return later
	}
	defer f.Close()
	return later && !ours || beingWritten(f)
}

// markUsed has a file that was here already go along on the next move too.
func markUsed(path string) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_NOW}, {Nsec: unix.UTIME_OMIT}}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, times, unix.AT_SYMLINK_NOFOLLOW)
}

// writeBeside makes a file or a link under a name that nobody else knows.
func writeBeside(r io.Reader, header *tar.Header) (draft string, err error) {
	dir := filepath.Dir(header.Name)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	if draft = filepath.Join(dir, ".sublet-"+rand.Text()); header.Typeflag == tar.TypeSymlink {
		err = os.Symlink(header.Linkname, draft)
	} else {
		var f *os.File
		if f, err = os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
			return "", err
		}
		_, err = io.Copy(f, r)
		err = cmp.Or(err, f.Chmod(header.FileInfo().Mode().Perm()), f.Close())
	}
	times := []unix.Timespec{{Nsec: unix.UTIME_NOW}, unix.NsecToTimespec(header.ModTime.UnixNano())}
	return draft, cmp.Or(err, unix.UtimesNanoAt(unix.AT_FDCWD, draft, times, unix.AT_SYMLINK_NOFOLLOW))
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
