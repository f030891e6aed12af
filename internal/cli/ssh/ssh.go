// Package ssh has the commands that treat a guest as a host: ssh and cp.
package ssh

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/work"
	"github.com/sublet/sublet/internal/home"
)

// Commands returns them in the order of the help.
func Commands() []*cobra.Command { return cli.Group(cli.Work, sshCommand(), copyCommand()) }

const domain = ".sublet"

// anyShell starts bash, or sh where there is none.
var anyShell = []string{"/bin/sh", "-c", `exec "$(command -v bash || echo /bin/sh)" "$@"`, "sh"}

func sshCommand() *cobra.Command {
	var config, stdio bool
	cmd := cli.WorkCommand("ssh NAME [COMMAND]…", "Open a shell in a guest, or make guests hosts for OpenSSH",
		func(ctx context.Context, s *cli.Session) error {
			name := guestOf(s.Args[0])
			if stdio {
				return work.Execute(ctx, s, name, client.ExecOptions{Subsystem: "ssh"}, true, false)
			}
			command, words := anyShell, s.Args[1:]
			if len(words) > 0 && words[0] == "--" {
				words = words[1:]
			}
			// As with ssh, the words are one line for the shell.
			if len(words) > 0 {
				command = append(slices.Clone(command), "-c", strings.Join(words, " "))
			}
			terminal := len(words) == 0 && term.IsTerminal(syscall.Stdin)
			return work.Execute(ctx, s, name, client.ExecOptions{Command: command}, true, terminal)
		})
	cmd.Long = cmd.Short + ".\n\nWith the block that --config prints, ssh, scp, rsync and editors reach NAME" + domain +
		", or NAME.INDEX" + domain + " for one of several."
	cmd.Example = "  sublet ssh train\n  sublet ssh --config >> ~/.ssh/config\n  rsync -a train.sublet:logs/ logs/"
	cmd.Flags().BoolVar(&config, "config", false, "print a block for ~/.ssh/config")
	cmd.Flags().BoolVar(&stdio, "stdio", false, "speak SSH on stdin and stdout, as a ProxyCommand")
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().Lookup("json").Hidden = true
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if config && len(args) > 0 {
			return cli.Usage("--config serves every guest, as NAME%s; leave the name out", domain)
		} else if config {
			return nil
		}
		return cli.Takes(cmd, args)
	}
	connected := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if config {
			return printConfig(cmd)
		}
		return connected(cmd, args)
	}
	return cmd
}

// guestOf also takes a host's name, in which an index follows a dot.
func guestOf(host string) string {
	return strings.Replace(strings.TrimSuffix(host, domain), ".", "/", 1)
}

// printConfig names this program and home in full, since an editor starts ssh with an environment of its own.
func printConfig(cmd *cobra.Command) error {
	program, errProgram := os.Executable()
	h, errHome := home.At("")
	if err := cmp.Or(errProgram, errHome); err != nil {
		return err
	}
	proxy := []string{"env", home.Env + "=" + string(h), program, "ssh", "--stdio"}
	if keyspace, _ := cmd.Flags().GetString("keyspace"); keyspace != "" {
		proxy = append(proxy, "--keyspace", keyspace)
	}
	line := strings.ReplaceAll(strings.Join(cli.Map(proxy, quoted), " "), "%", "%%")
	_, err := fmt.Fprintf(cmd.OutOrStdout(), `
# The fleet's bus vouches for both ends, and a guest has a new host key for each connection.
Host *%s
  ProxyCommand %s '%%n'
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  LogLevel ERROR
`, domain, line)
	return err
}

var plainWord = regexp.MustCompile(`^[\w./=-]+$`)

func quoted(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
