//go:build linux

package proc

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Exec finds a launch's program and has fork start it. Its errors say what the user can do.
func Exec(l *pb.Launch, fork func(program string) (pid int, err error)) (int, error) {
	program, err := lookUp(l)
	if err = cmp.Or(writable(l.GetView().GetInPlace()), readable(l.GetPaths()), err); err == nil {
		var pid int
		if pid, err = fork(program); pid != 0 {
			return pid, nil
		}
		return 0, explainExec(l.GetCommand()[0], err)
	}
	if l.GetSandbox() != nil {
		err = fmt.Errorf("%w (as a guest of someone else's machine, "+
			"it sees only the system's files and what the owner shares)", err)
	}
	return 0, err
}

func writable(inPlace string) error {
	if inPlace == "" {
		return nil
	}
	if err := unix.Access(inPlace, unix.W_OK|unix.X_OK); err != nil {
		return fmt.Errorf("it runs in place, and needs to write to %s: %w", inPlace, err)
	}
	return nil
}

// readable opens each path, since access does not ask Landlock.
func readable(paths []string) error {
	for _, path := range paths {
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC|unix.O_NOCTTY, 0)
		if err != nil {
			return fmt.Errorf("it needs to read %s: %w", path, err)
		}
		_ = unix.Close(fd) // It was only opened.
	}
	return nil
}

func inside(l *pb.Launch, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(l.GetPath(), path)
}

func runnable(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && unix.Access(path, unix.X_OK) == nil
}

// OnPath finds a program by the guest's PATH and not ours, or returns "".
func OnPath(l *pb.Launch, name string) string {
	var search string
	if i := slices.IndexFunc(l.GetEnv(), func(pair string) bool { return strings.HasPrefix(pair, "PATH=") }); i >= 0 {
		search = l.GetEnv()[i][len("PATH="):]
	}
	for _, dir := range filepath.SplitList(search) {
		if path := inside(l, filepath.Join(dir, name)); runnable(path) {
			return path
		}
	}
	return ""
}

// lookUp finds the program as a shell in the working directory would.
func lookUp(l *pb.Launch) (string, error) {
	name := l.GetCommand()[0]
	if strings.Contains(name, "/") {
		if _, err := os.Stat(inside(l, name)); errors.Is(err, fs.ErrNotExist) {
			return "", fmt.Errorf("there is no %s on this member; check its name, and that it is shipped", name)
		}
		return inside(l, name), nil
	}
	if path := OnPath(l, name); path != "" {
		return path, nil
	}
	if runnable(inside(l, name)) {
		return "", fmt.Errorf("%q is not on the PATH; for the shipped file, write ./%s", name, name)
	}
	return "", fmt.Errorf("%q is not on this member's PATH; install it there, or give its full path", name)
}

func explainExec(name string, err error) error {
	switch {
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%s is not executable; run chmod +x on it and send it again", name)
	case errors.Is(err, syscall.ENOEXEC):
		return fmt.Errorf("%s is no program for this machine; a script needs a #! line", name)
	case errors.Is(err, syscall.ENOENT):
		return fmt.Errorf("the interpreter or loader that %s names is not on this member; "+
			"check its #! line, and for Windows line ends", name)
	}
	return fmt.Errorf("%s: %w", name, err)
}
