package slurm

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/words"
)

// Commands returns sublet's own commands that go with Slurm's.
func Commands() []*cobra.Command {
	parent := cli.Parent("slurm", "Use the fleet through sbatch, squeue and Slurm's other commands")
	parent.AddCommand(&cobra.Command{
		Use: "install DIR", Short: "Link " + strings.Join(Names(), ", ") + " in a directory to this program", Args: cli.Takes,
		RunE: func(cmd *cobra.Command, args []string) error { return install(cli.PrinterOf(cmd), args[0]) },
	})
	return append(cli.Group(cli.Work, parent), &cobra.Command{
		Use: returns.Argument, Hidden: true, Args: cli.Takes,
		RunE: func(cmd *cobra.Command, _ []string) error {
			spool, err := returns.Open()
			if err != nil {
				return err
			}
			return spool.Serve(cmd.Context())
		},
	})
}

// install replaces nothing but links to a sublet, so a real Slurm is safe from it.
func install(p cli.Printer, dir string) error {
	self, err := os.Executable()
	dir, errDir := filepath.Abs(dir)
	if err := cmp.Or(err, errDir); err != nil {
		return err
	}
	for _, name := range Names() {
		link := filepath.Join(dir, name)
		target, _ := os.Readlink(link) // Then it is not ours.
		if _, err := os.Lstat(link); err == nil && target != self && filepath.Base(target) != "sublet" {
			return fmt.Errorf("%s exists, and is not sublet's; choose another directory, such as ~/.local/bin", link)
		}
	}
	for _, name := range Names() {
		link := filepath.Join(dir, name)
		_ = os.Remove(link) // It may not be there.
		if err := cmp.Or(os.MkdirAll(dir, 0o777), os.Symlink(self, link)); err != nil {
			return fmt.Errorf("%w; choose a directory that you can write to, such as ~/.local/bin", err)
		}
	}
	if found, _ := exec.LookPath("sbatch"); found != filepath.Join(dir, "sbatch") {
		p.Remark("sublet: to use them, run: export PATH=%s:$PATH", words.Quoted(dir))
	}
	return p.Result(nil, func(out *cli.Page) { out.Line("linked %s in %s", strings.Join(Names(), ", "), dir) })
}
