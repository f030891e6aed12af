package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/backup"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
)

func backupCommand() *cobra.Command {
	return &cobra.Command{
		Use: "backup FILE", Short: "Write the running fleet, with its keys, to a file", GroupID: cli.Operators,
		Args: cli.Takes,
		Long: "Write the fleet's document, users, secrets, stored files, logs, history and keys to one file, " +
			"while it runs.\n\n" +
			"Run it in the fleet's own home. Whoever has the file has the fleet, so keep it as safe as that home.",
		RunE: func(cmd *cobra.Command, args []string) error {
			h, err := home.At("")
			if err != nil {
				return err
			}
			version, size, err := takeBackup(cmd.Context(), h, args[0])
			if err == nil {
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s holds the fleet at version %d, with its keys, in %s\n",
					args[0], version, units.Size(size))
			}
			return err
		},
	}
}

func takeBackup(ctx context.Context, h home.Home, path string) (version, size uint64, err error) {
	if !auth.Founded(h) {
		return 0, 0, fmt.Errorf("no fleet was founded in %s, and a backup needs its keys; "+
			"run this where `sublet up` or `sublet serve bus` first ran", h)
	}
	if !replaceable(path) {
		return 0, 0, fmt.Errorf("%s exists, and is no backup that could be replaced; name another file", path)
	}
	admin, err := auth.User(h)
	if err != nil {
		return 0, 0, err
	}
	nc, err := bus.Connect(admin)
	if err != nil {
		return 0, 0, fmt.Errorf("the bus does not answer (%w); start it with `sublet up` or `sublet serve bus`", err)
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return 0, 0, err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)),
		renameio.WithStaticPermissions(0o600))
	if err != nil {
		return 0, 0, fmt.Errorf("cannot write %s: %w; name a file in a directory of yours",
			path, cmp.Or(errors.Unwrap(err), err))
	}
	defer func() { _ = file.Cleanup() }() // At worst a hidden file is left.
	manifest, err := backup.Write(ctx, file, h, js, release())
	info, errStat := file.Stat()
	if err = cmp.Or(err, errStat); err != nil {
		return 0, 0, fmt.Errorf("no backup was written: %w", err)
	}
	return manifest.Version, uint64(info.Size()), cmp.Or(file.CloseAtomicallyReplace(), home.SyncDir(filepath.Dir(path)))
}

// replaceable opens only a regular file, since opening a pipe waits for a writer.
func replaceable(path string) bool {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return err != nil
	}
	earlier, err := backup.Open(path)
	if err == nil {
		_ = earlier.Close() // It was only read.
	}
	return err == nil || info.Size() == 0
}

func restoreCommand() *cobra.Command {
	var replace bool
	cmd := &cobra.Command{
		Use: "restore FILE", Short: "Make this home the fleet's own again, from a backup", GroupID: cli.Operators,
		Args: cli.Takes,
		Long: "Put a backup's keys and stores in this home, as a bus of one server. " +
			"Nothing may be serving the old fleet.\n\n" +
			"At the next `sublet up`, the leader adopts what members are running, and stops nothing by itself.",
		RunE: func(cmd *cobra.Command, args []string) error {
			h, err := home.At("")
			if err != nil {
				return err
			}
			file, err := backup.Open(args[0])
			if err != nil {
				return err
			}
			defer func() { _ = file.Close() }() // It was only read.
			aside, err := restore(cmd.Context(), h, file, replace)
			if err != nil {
				return err
			}
			if aside != "" {
				cmd.PrintErrf("what was here before is in %s\n", aside)
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s has the fleet as it was at %s; start it with `sublet up`\n",
				h, file.Manifest.TakenAt.Local().Format(time.DateTime))
			return err
		},
	}
	cmd.Flags().BoolVar(&replace, "replace", false,
		"set aside the fleet that this home has; its members' directories stay")
	return cmd
}

// fleetParts are all that a home has of a fleet. The keys come last, since they mark it as founded.
var fleetParts = []string{
	"store/single", "store/single.copied", "store/cluster", "store/accounts", "server.json", "site.json", "ca.pem",
	"up.members", "auth",
}

// restore builds the fleet in a directory of its own, so that a bad file changes nothing.
func restore(ctx context.Context, h home.Home, file *backup.File, replace bool) (aside string, err error) {
	lock, err := home.Lock(h.Store(""), "bus")
	if errors.Is(err, home.ErrLocked) {
		return "", fmt.Errorf("a fleet is running in %s; stop it first, or set %s to another directory", h, home.Env)
	}
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if _, err := os.Stat(h.Auth("")); err == nil && !replace {
		return "", fmt.Errorf("%s already belongs to a fleet; "+
			"add --replace to set that aside, or set %s to another directory", h, home.Env)
	}
	staging := home.Home(filepath.Join(string(h), "restoring"))
	defer func() { err = cmp.Or(err, os.RemoveAll(string(staging))) }()
	if err := cmp.Or(os.RemoveAll(string(staging)), unpack(ctx, staging, h, file)); err != nil {
		return "", fmt.Errorf("the backup cannot be restored, and nothing has changed: %w", err)
	}
	aside = filepath.Join(string(h), "replaced-"+time.Now().Format("20060102-150405"))
	if err := moveParts(string(h), aside); err != nil {
		return "", err
	}
	if _, err := os.Stat(aside); err != nil {
		aside = ""
	}
	return aside, cmp.Or(moveParts(string(staging), string(h)), home.SyncDir(h.Store("")), home.SyncDir(string(h)))
}

func unpack(ctx context.Context, h, replaced home.Home, file *backup.File) error {
	if err := file.Unpack(h); err != nil {
		return err
	}
	authority, err := auth.Open(h)
	if err != nil {
		return err
	}
	revoked, err := authority.InheritRevocations(replaced)
	if err != nil {
		return err
	}
	if err := busserver.Single(h); err != nil {
		return err
	}
	return busserver.Offline(h, authority, slog.New(slog.DiscardHandler),
		func(js jetstream.JetStream) error { return file.Fill(ctx, js, revoked) })
}

func moveParts(from, to string) error {
	for _, part := range fleetParts {
		if _, err := os.Lstat(filepath.Join(from, part)); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := os.MkdirAll(filepath.Dir(filepath.Join(to, part)), 0o700); err != nil {
			return err
		}
		if err := os.Rename(filepath.Join(from, part), filepath.Join(to, part)); err != nil {
			return err
		}
	}
	return nil
}
