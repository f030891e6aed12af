//go:build linux

package harness

import (
	"context"
	"os"
	"path/filepath"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// InProject has commands from now on run in a directory of their own, which holds a copy of from unless that is "".
func (f *Fleet) InProject(from string) {
	f.t.Helper()
	f.cwd = f.Path("project")
	if f.Must(os.MkdirAll(f.cwd, 0o755)); from != "" {
		f.Must(os.CopyFS(f.cwd, os.DirFS(from)))
	}
}

// Read returns a file of the project.
func (f *Fleet) Read(name string) string {
	f.t.Helper()
	text, err := os.ReadFile(filepath.Join(f.cwd, name))
	f.Must(err)
	return string(text)
}

// AwaitTask waits for a task to end.
func (f *Fleet) AwaitTask(name string) *pb.WorkView {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), 2*patience)
	defer cancel()
	task, err := f.Client().Watch(ctx, name, client.WatchOptions{})
	f.Must(err)
	return task
}

// Wait waits for a process to end by itself, and returns its exit code.
func (p *Process) Wait() int {
	p.fleet.t.Helper()
	return p.End(0)
}

// PID is the process's id.
func (p *Process) PID() int { return p.cmd.Process.Pid }
