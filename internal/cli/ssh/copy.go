package ssh

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"

	"github.com/pkg/sftp"
	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/units"
)

func copyCommand() *cobra.Command {
	cmd := cli.WorkCommand("cp SRC DST", "Copy a file or directory to or from a running guest",
		func(ctx context.Context, s *cli.Session) error {
			from, to := parsePlace(s.Args[0]), parsePlace(s.Args[1])
			c := &copier{}
			err := withFiles(ctx, s, cmp.Or(from.guest, to.guest), func(remote *sftp.Client) error {
				return c.copyTop(guestFiles{remote}, from, to)
			})
			if err != nil {
				return fmt.Errorf("cannot copy %s to %s: %w", s.Args[0], s.Args[1], err)
			}
			if len(c.skipped) > 0 {
				s.Remark("sublet: warning: left out %s, which is no file, directory or link", cli.Some(c.skipped))
			}
			return s.Result(cli.Object{{"files", c.files}, {"bytes", c.bytes}}, func(out *cli.Page) {
				out.Line("copied %s (%s)", units.Count(c.files, "file"), units.Size(c.bytes))
			})
		})
	cmd.Long = cmd.Short + ".\n\nOne of the two is NAME:PATH or NAME/INDEX:PATH, " +
		"where PATH starts in the guest's directory. " +
		"If DST is a directory, the copy goes into it."
	cmd.Example = "  sublet cp train:checkpoints .\n  sublet cp config.yaml sweep/3:"
	cmd.ValidArgsFunction = nil
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if err := cli.Takes(cmd, args); err != nil {
			return err
		}
		if (parsePlace(args[0]).guest == "") == (parsePlace(args[1]).guest == "") {
			return cli.Usage("one of SRC and DST must be NAME:PATH, and the other on this machine; " +
				"put ./ before a path here that has a colon")
		}
		return nil
	}
	return cmd
}

// place is a path in a guest, or without one on this machine.
type place struct{ guest, path string }

var inGuest = regexp.MustCompile(`(?s)^([A-Za-z0-9][\w-]*(?:[/.]\d+)?(?:\.sublet)?):(.*)$`)

func parsePlace(text string) place {
	if m := inGuest.FindStringSubmatch(text); m != nil {
		return place{guestOf(m[1]), cmp.Or(m[2], ".")}
	}
	return place{path: text}
}

// withFiles serves a guest's files for as long as use takes. What became of the guest explains more than use's error.
func withFiles(ctx context.Context, s *cli.Session, guest string, use func(*sftp.Client) error) error {
	requests, toServer := io.Pipe()
	fromServer, answers := io.Pipe()
	ended := make(chan error, 1)
	go func() {
		result, err := s.Exec(ctx, guest, client.ExecOptions{Subsystem: "sftp", Stdin: requests, Stdout: answers})
		if result.GetDetail() != "" {
			err = errors.New("the copy " + result.GetDetail())
		}
		_, _ = requests.Close(), answers.Close() // Neither can fail.
		ended <- err
	}()
	remote, err := sftp.NewClientPipe(fromServer, toServer, sftp.UseConcurrentWrites(true))
	if err == nil {
		err = use(remote)
	}
	_ = toServer.Close()
	if errServer := <-ended; err != nil {
		return cmp.Or(errServer, err)
	}
	return nil
}

type copier struct {
	from, to fileSystem
	files    int
	bytes    uint64
	skipped  []string
}

// copyTop follows links in the two paths themselves, as cp does, and none beneath them.
func (c *copier) copyTop(remote guestFiles, from, to place) error {
	statFrom, statTo := remote.Stat, os.Stat
	if from.guest == "" {
		statFrom, statTo = os.Stat, remote.Stat
	}
	info, err := statFrom(from.path)
	if err != nil {
		return err
	}
	dir, name := path.Dir(to.path), path.Base(to.path)
	if into, err := statTo(to.path); err == nil && into.IsDir() {
		if dir, name = to.path, path.Base(from.path); name == ".." || name == "/" {
			name = "."
		}
	} else if strings.HasSuffix(to.path, "/") {
		return fmt.Errorf("there is no directory %s; make it first", to.path)
	}
	if from.guest == "" {
		c.from, c.to = localFiles{}, remote
		return c.copy(from.path, path.Join(dir, name), info)
	}
	// Whatever names and links the guest sends, nothing is written outside the copy.
	if info.IsDir() {
		if err := os.Mkdir(path.Join(dir, name), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		dir, name = path.Join(dir, name), "."
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	c.from, c.to = remote, localFiles{root}
	return c.copy(from.path, name, info)
}

func (c *copier) copy(from, to string, info fs.FileInfo) error {
	if info.IsDir() {
		entries, err := c.from.ReadDir(from)
		if err = cmp.Or(err, c.to.MkdirAll(to)); err != nil {
			return fmt.Errorf("%s: %w", from, err)
		}
		for _, entry := range entries {
			if err := c.copy(path.Join(from, entry.Name()), path.Join(to, entry.Name()), entry); err != nil {
				return err
			}
		}
		return nil
	}
	// It gets its name only once it is whole.
	partial := path.Join(path.Dir(to), ".sublet-cp-"+rand.Text())
	var err error
	switch {
	case info.Mode().IsRegular():
		err = c.copyFile(from, partial, info)
	case info.Mode()&fs.ModeSymlink != 0:
		var target string
		if target, err = c.from.ReadLink(from); err == nil {
			err = c.to.Symlink(target, partial)
		}
	default:
		c.skipped = append(c.skipped, from)
		return nil
	}
	if c.files++; err == nil {
		err = c.to.PosixRename(partial, to)
	}
	if err != nil {
		_ = c.to.Remove(partial) // It may not have been made.
		return fmt.Errorf("%s: %w", from, err)
	}
	return nil
}

func (c *copier) copyFile(from, to string, info fs.FileInfo) error {
	r, err := c.from.OpenReader(from)
	if err != nil {
		return err
	}
	defer r.Close()
	w, err := c.to.OpenWriter(to, info.Mode().Perm())
	if err != nil {
		return err
	}
	var n int64
	if remote, ok := w.(*sftp.File); ok {
		// Only given the file itself does it keep several writes under way.
		n, err = remote.ReadFrom(r)
	} else {
		n, err = io.Copy(w, r)
	}
	c.bytes += uint64(n)
	return cmp.Or(err, w.Close())
}
