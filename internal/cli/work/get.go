package work

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/internal/units"
)

func getCommand() *cobra.Command {
	var opts client.GetOptions
	cmd := cli.WorkCommand("get NAME [DIR]", "Fetch the files that a task has made, so far or in the end",
		func(ctx context.Context, s *cli.Session) error {
			name, _, _ := strings.Cut(s.Args[0], "/")
			dir := filepath.Join(client.OutDir(name), opts.Step)
			if len(s.Args) > 1 {
				dir = s.Args[1]
			}
			fetched, err := s.Get(ctx, s.Args[0], dir, opts)
			if err != nil && len(fetched) == 0 {
				return err
			}
			if err == nil && name == s.Args[0] {
				WarnOfStale(s.Printer, dir, fetched)
			}
			TellSetAside(s.Printer, fetched)
			rows := cli.Map(fetched, func(f client.Fetched) cli.Object {
				if f.Note != "" {
					s.Remark("%s/%d: %s", name, f.Index, f.Note)
				}
				return cli.Object{
					{"index", f.Index}, {"directory", f.Dir}, {"files", append([]string{}, f.Files...)}, {"bytes", f.Bytes},
					{"set_aside", append([]string{}, f.SetAside...)},
				}
			})
			return errors.Join(s.Result(rows, func(out *cli.Page) {
				out.Line("%s: %s", s.Args[0], DescribeFetched(fetched, dir))
			}), err)
		})
	cmd.Long = cmd.Short + ".\n\nEach subtask's go to DIR/INDEX, where DIR is sublet-out/NAME by default, " +
		"or sublet-out/NAME/STEP with --step. A file there that you have made or changed is kept, and the task's " +
		"version goes to DIR/INDEX/sublet-new. " +
		"For a program, it fetches each replica's whole directory."
	cmd.Flags().StringVar(&opts.Step, "step", "", "the `STEP` to fetch (default: the last that it has reached)")
	cmd.Flags().BoolVar(&opts.All, "all", false,
		"fetch the whole directory, with its shipped code and what --output left out")
	cli.ParsedFlag(cmd.Flags(), &opts.Attempt, "attempt", spec.Whole,
		"fetch what the attempt of this `NUMBER` had written when it was stopped")
	return cmd
}

// TellSetAside says which files were not replaced.
func TellSetAside(p cli.Printer, fetched []client.Fetched) {
	for _, f := range fetched {
		if len(f.SetAside) > 0 {
			p.Remark("sublet: %s", cli.SetAside(f))
		}
	}
}

// WarnOfStale points out results that an earlier task of the same name has left among these.
func WarnOfStale(p cli.Printer, dir string, fetched []client.Fetched) {
	fresh := map[string]bool{}
	for _, f := range fetched {
		fresh[cli.Number(f.Index)] = true
	}
	entries, _ := os.ReadDir(dir) // Then nothing is there.
	stale := slices.DeleteFunc(cli.Map(entries, os.DirEntry.Name), func(name string) bool {
		_, err := strconv.Atoi(name)
		return err != nil || fresh[name]
	})
	if len(stale) > 0 {
		p.Remark("sublet: warning: %s also holds %s, from some earlier run", dir, cli.Some(stale))
	}
}

// DescribeFetched sums up the files that were written.
func DescribeFetched(fetched []client.Fetched, dir string) string {
	var files, setAside int
	var bytes uint64
	for _, f := range fetched {
		files, setAside, bytes = files+len(f.Files), setAside+len(f.SetAside), bytes+f.Bytes
	}
	switch {
	case len(fetched) == 0:
		return "it has made no files"
	case len(fetched) == 1:
		dir = fetched[0].Dir
	}
	if files == 0 && setAside > 0 {
		return "replaced nothing in " + dir
	} else if files == 0 {
		return dir + " is up to date"
	}
	return fmt.Sprintf("wrote %s (%s) to %s", units.Count(files, "file"), units.Size(bytes), dir)
}
