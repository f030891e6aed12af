//go:build linux

package github

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

var build = sync.OnceValues(func() ([]byte, error) {
	return exec.CommandContext(context.Background(), "go", "build", "-o", harness.Bin,
		"github.com/sublet/sublet/e2e/github/runner").CombinedOutput()
})

// Program returns the path of the runner program, which it builds beside the harness's binaries.
func Program(t testing.TB) string {
	if output, err := build(); err != nil {
		t.Fatalf("building the runner: %v\n%s", err, output)
	}
	return filepath.Join(harness.Bin, "runner")
}

// Publish offers a release of the runner program. If it is not intact, it differs from its published checksum.
func (s *Server) Publish(t testing.TB, intact bool) {
	var archive bytes.Buffer
	script, zipped := "#!/bin/sh\nexec "+Program(t)+"\n", gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	errHeader := files.WriteHeader(&tar.Header{Name: "./run.sh", Mode: 0o755, Size: int64(len(script))})
	_, errWrite := files.Write([]byte(script))
	if err := errors.Join(errHeader, errWrite, files.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	sum := sha256.Sum256(archive.Bytes())
	if !intact {
		sum[0]++
	}
	s.locked(func() { s.archive, s.checksum = archive.Bytes(), fmt.Sprintf("%x", sum) })
}

func (s restAPI) listDownloads(call) (int, any) {
	var all []object
	for _, build := range [][2]string{{"osx", "x64"}, {"linux", "x64"}, {"linux", "arm64"}} {
		url := s.http.URL + map[string]string{"linux": "/releases/runner.tar.gz", "osx": "/releases/not-for-linux"}[build[0]]
		all = append(all, object{
			"os": build[0], "architecture": build[1], "download_url": url, "filename": "runner.tar.gz",
			"sha256_checksum": orNull(s.checksum), "temp_download_token": downloadToken + rand.Text(),
		})
	}
	return http.StatusOK, all
}

const downloadToken = "download-"

// download asks for a token, as Enterprise Server does.
func (s *Server) download(w http.ResponseWriter, r *http.Request) {
	if !strings.HasPrefix(r.Header.Get("Authorization"), "Bearer "+downloadToken) {
		http.NotFound(w, r)
		return
	}
	s.locked(func() {
		s.counts.Downloads++
		_, _ = w.Write(s.archive) // Whoever asked will notice.
	})
}
