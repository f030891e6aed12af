package ssh

import (
	"io"
	"io/fs"
	"os"

	"github.com/pkg/sftp"
)

// fileSystem is either end of a copy. Its names are those of the SFTP client.
type fileSystem interface {
	ReadDir(string) ([]fs.FileInfo, error)
	ReadLink(string) (string, error)
	OpenReader(string) (io.ReadCloser, error)
	OpenWriter(string, fs.FileMode) (io.WriteCloser, error)
	MkdirAll(string) error
	Symlink(target, name string) error
	PosixRename(from, to string) error
	Remove(string) error
}

type guestFiles struct{ *sftp.Client }

func (g guestFiles) OpenReader(name string) (io.ReadCloser, error) { return g.Open(name) }

func (g guestFiles) OpenWriter(name string, mode fs.FileMode) (io.WriteCloser, error) {
	f, err := g.Create(name)
	if err != nil {
		return nil, err
	}
	return f, f.Chmod(mode)
}

// localFiles reads anywhere, and writes only beneath its root.
type localFiles struct{ *os.Root }

func (localFiles) ReadDir(name string) ([]fs.FileInfo, error) {
	dir, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdir(0)
}

func (localFiles) ReadLink(name string) (string, error) { return os.Readlink(name) }

func (localFiles) OpenReader(name string) (io.ReadCloser, error) { return os.Open(name) }

func (l localFiles) OpenWriter(name string, mode fs.FileMode) (io.WriteCloser, error) {
	return l.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
}

func (l localFiles) MkdirAll(name string) error { return l.Root.MkdirAll(name, 0o755) }

func (l localFiles) PosixRename(from, to string) error { return l.Rename(from, to) }
