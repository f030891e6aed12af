package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
)

// Takes checks a command's arguments against its usage line, in which one in brackets may be left out and a last one
// that ends in … repeated.
func Takes(cmd *cobra.Command, args []string) error {
	var wanted []string
	for _, word := range strings.Fields(cmd.Use)[1:] {
		if strings.HasPrefix(word, "-") {
			break
		}
		wanted = append(wanted, word)
	}
	switch {
	case len(args) < len(wanted) && !strings.HasPrefix(wanted[len(args)], "["):
		return Usage("%s is missing; usage: %s", strings.TrimSuffix(wanted[len(args)], "…"), cmd.UseLine())
	case len(args) > len(wanted) && !strings.HasSuffix(cmd.Use, "…"):
		return Usage("%.80q is one argument too many; usage: %s", args[len(wanted)], cmd.UseLine())
	}
	return nil
}

// Session is one command's connection and output.
type Session struct {
	*client.Client
	Printer
	Args []string
}

// Command makes one that talks to a fleet, and takes --json.
func Command(use, short string, run func(context.Context, *Session) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: Takes}
	JSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := connect(cmd)
		if err != nil {
			return err
		}
		defer c.Close()
		return run(cmd.Context(), &Session{c, PrinterOf(cmd), args})
	}
	cmd.ValidArgsFunction = Complete
	return cmd
}

// WorkCommand makes one that names work, and so takes --keyspace too.
func WorkCommand(use, short string, run func(context.Context, *Session) error) *cobra.Command {
	cmd := Command(use, short, run)
	cmd.Flags().String("keyspace", "", "the keyspace to look in (default: your own)")
	return cmd
}

func connect(cmd *cobra.Command) (*client.Client, error) {
	keyspace, _ := cmd.Flags().GetString("keyspace") // A command without the flag uses the default.
	if err := fleet.CheckName(keyspace); err != nil && keyspace != "" {
		return nil, Usage("--keyspace: %v", err)
	}
	return client.Connect(client.Options{Keyspace: keyspace})
}
