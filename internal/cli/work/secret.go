package work

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// shortestMasked is the shortest value that members blank out of a guest's output.
const shortestMasked = 4

func secretCommand() *cobra.Command {
	var file string
	var raw bool
	var value []byte
	set := cli.WorkCommand("set NAME", "Store a value, encrypted, for work that lists it under secrets",
		func(ctx context.Context, s *cli.Session) error {
			err := s.Effects(s.SetSecret(ctx, s.Args[0], value))
			if err == nil && len(bytes.TrimSpace(value)) < shortestMasked {
				s.Remark("warning: a value of under %d bytes is not masked in logs", shortestMasked)
			}
			return err
		})
	set.Long = set.Short + ".\n\nThe value is asked for, or read from standard input or --file. " +
		"Text loses its byte-order mark and Windows line ends, and a single line the white space around it. " +
		"Anything else is stored as it is."
	set.Example = "  sublet secret set HF_TOKEN\n  sublet secret set DEPLOY_KEY --file ~/.ssh/deploy"
	set.Flags().StringVar(&file, "file", "", "read the value from this `FILE`")
	set.Flags().BoolVar(&raw, "raw", false, "store exactly the bytes that are given")
	set.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) > 1 || len(args) == 1 && bytes.ContainsRune([]byte(args[0]), '=') {
			return cli.Usage("give only the name, and type or pipe the value in: on the command line, " +
				"your shell's history and `ps` would show it")
		}
		if err := cli.Takes(cmd, args); err != nil {
			return err
		}
		if err := definition.CheckSecretName(args[0]); err != nil {
			return cli.Usage("%v", err)
		}
		return nil
	}
	set.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		if value, err = readSecret(cmd, args[0], file); !raw {
			value = secretText(value, file == "")
		}
		return err
	}

	cmd := cli.Parent("secret", "Set, list or delete secrets")
	cmd.AddCommand(set,
		cli.WorkCommand("list", "List secrets, without their values", func(ctx context.Context, s *cli.Session) error {
			secrets, err := s.Secrets(ctx)
			if err != nil {
				return err
			}
			rows := cli.Map(secrets, func(s *pb.Secret) cli.Object {
				return cli.Object{
					{"name", s.GetName()}, {"keyspace", s.GetKeyspace()}, {"set_by", s.GetSetBy()}, {"set_at", s.GetSetAt()},
				}
			})
			return s.Result(rows, func(out *cli.Page) {
				out.List("NAME|SET BY|SET", cli.Map(secrets, func(s *pb.Secret) []string {
					return []string{s.GetName(), s.GetSetBy(), cli.Clock(s.GetSetAt())}
				}))
			})
		}),
		cli.WorkCommand("delete NAME", "Delete a secret that no work uses", func(ctx context.Context, s *cli.Session) error {
			return s.Effects(s.DeleteSecret(ctx, s.Args[0]))
		}),
	)
	for _, sub := range cmd.Commands() {
		sub.ValidArgsFunction = cobra.NoFileCompletions
	}
	return cmd
}

// secretText takes from a value what an editor or a shell has added to it. A file of several lines keeps its last
// line end, without which ssh refuses a key.
func secretText(value []byte, piped bool) []byte {
	text, err := spec.Text(value)
	// Random bytes may begin like UTF-16, but only with NULs are they of no use as they are.
	decoded := utf8.Valid(value) || bytes.IndexByte(value, 0) >= 0
	control := func(r rune) bool { return unicode.IsControl(r) && r != '\n' && r != '\t' }
	if err != nil || !decoded || len(value) == secretReadBytes || strings.ContainsFunc(text, control) {
		return value
	}
	if line := strings.TrimSpace(text); !strings.Contains(line, "\n") {
		text = line
	} else if piped {
		text = strings.TrimSuffix(text, "\n")
	}
	return []byte(text)
}

// secretReadBytes leaves room for UTF-16 and line ends, and for any excess to be noticed.
const secretReadBytes = 4 * client.MaxSecretBytes

func readSecret(cmd *cobra.Command, name, file string) ([]byte, error) {
	if file != "" {
		f, err := os.Open(file)
		if err != nil {
			return nil, fmt.Errorf("--file: %w", err)
		}
		defer f.Close()
		value, err := io.ReadAll(io.LimitReader(f, secretReadBytes))
		if err != nil {
			return nil, fmt.Errorf("--file: %w", err)
		}
		return value, nil
	}
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(cmd.InOrStdin(), secretReadBytes)) }
	if f, ok := cmd.InOrStdin().(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		before, err := term.GetState(int(f.Fd()))
		if err != nil {
			return nil, err
		}
		// Ctrl-C would otherwise leave the terminal without echo.
		defer func() { _ = term.Restore(int(f.Fd()), before) }()
		defer cmd.PrintErrln()
		cmd.PrintErrf("value of %s (not shown): ", name)
		read = func() ([]byte, error) { return term.ReadPassword(int(f.Fd())) }
	}
	var value []byte
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-cmd.Context().Done():
		return nil, cmd.Context().Err()
	}
}
