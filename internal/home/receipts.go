package home

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// receiptsOutlast is how long receipts are kept at least, since their directory is made only once its files arrive.
const receiptsOutlast = 24 * time.Hour

// Receipts returns the folder that lists what has been fetched into a directory. To make one also removes those of
// directories that have gone. Errors are passed over, since a file that has no receipt is merely never replaced.
func (h Home) Receipts(dir string) string {
	const link = "directory"
	dir, _ = filepath.Abs(dir)
	dir, all := Resolve(dir), filepath.Join(string(h), "fetched")
	folder := filepath.Join(all, fmt.Sprintf("%.12x", sha256.Sum256([]byte(dir))))
	if os.MkdirAll(folder, 0o700) != nil || os.Symlink(dir, filepath.Join(folder, link)) != nil {
		return folder
	}
	others, _ := os.ReadDir(all)
	for _, other := range others {
		if info, err := other.Info(); err != nil || time.Since(info.ModTime()) < receiptsOutlast {
			continue
		}
		if _, err := os.Stat(filepath.Join(all, other.Name(), link)); errors.Is(err, fs.ErrNotExist) {
			_ = os.RemoveAll(filepath.Join(all, other.Name()))
		}
	}
	return folder
}
