package main

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/deploy/systemd"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/manpage"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const packagedProgram = "/usr/bin/sublet"

func packageFilesCommand() *cobra.Command {
	return &cobra.Command{
		Use: "package-files PREFIX", Short: "Write the man pages, completions and units that a package puts under /usr",
		Hidden: true, Args: cli.Takes,
		RunE: func(cmd *cobra.Command, args []string) error {
			files, err := packageFiles(cmd.Root())
			if err != nil {
				return err
			}
			for name, content := range files {
				path := filepath.Join(args[0], name)
				if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755),
					os.WriteFile(path, []byte(content), 0o644)); err != nil {
					return err
				}
			}
			return nil
		},
	}
}

func packageFiles(root *cobra.Command) (map[string]string, error) {
	var bash, zsh, fish strings.Builder
	if err := errors.Join(root.GenBashCompletionV2(&bash, true), root.GenZshCompletion(&zsh),
		root.GenFishCompletion(&fish, true)); err != nil {
		return nil, err
	}
	files := map[string]string{
		"share/bash-completion/completions/sublet":    bash.String(),
		"share/zsh/vendor-completions/_sublet":        zsh.String(),
		"share/fish/vendor_completions.d/sublet.fish": fish.String(),
	}
	date := time.Now()
	if seconds, err := strconv.ParseInt(os.Getenv("SOURCE_DATE_EPOCH"), 10, 64); err == nil {
		date = time.Unix(seconds, 0)
	}
	for name, page := range manpage.Pages(root, date) {
		files["share/man/man1/"+name] = page
	}
	for _, unit := range packagedUnits() {
		content, err := unit.Packaged()
		if err != nil {
			return nil, err
		}
		files["lib/systemd/system/"+unit.Name+".service"] = string(content)
	}
	return files, nil
}

// packagedUnits take no flags, since a home remembers those that it was first given.
func packagedUnits() []systemd.Unit {
	environment := []string{homePair(home.Installed)}
	up := fleetUnit
	up.Command, up.Environment = []string{packagedProgram, "up"}, environment
	return []systemd.Unit{up, {
		Name: "sublet-agent", Description: "sublet, lending this machine",
		Command: []string{packagedProgram, "serve", "agent"}, Environment: environment,
		Needs: auth.File(home.Installed, pb.Role_ROLE_MEMBER, "*"),
	}}
}
