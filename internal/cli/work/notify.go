package work

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
)

func notifyCommand() *cobra.Command {
	add := cli.Command("add ADDRESS", "Have your notifications go to a URL, or to mailto:NAME@DOMAIN",
		func(ctx context.Context, s *cli.Session) error { return s.Effects(s.AddAddress(ctx, s.Args[0])) })
	add.Example = "  sublet notify add mailto:me@example.org\n  sublet run --detach --notify end,lost -- python train.py"
	remove := cli.Command("rm ADDRESS", "Send nothing more to an address",
		func(ctx context.Context, s *cli.Session) error { return s.Effects(s.RemoveAddress(ctx, s.Args[0])) })
	list := cli.Command("ls", "List your addresses", func(ctx context.Context, s *cli.Session) error {
		addresses, err := s.Addresses(ctx)
		if err != nil {
			return err
		}
		if len(addresses) == 0 && !s.JSON {
			s.Remark("you have no address; give one with `sublet notify add`")
		}
		rows := cli.Map(addresses, func(address string) cli.Object { return cli.Object{{"address", address}} })
		return s.Result(rows, func(out *cli.Page) {
			for _, address := range addresses {
				out.Line("%s", address)
			}
		})
	})
	list.Aliases, remove.Aliases = []string{"list"}, []string{"delete"}
	cmd := cli.Parent("notify", "Say where `run --notify` tells you of ends, failures and lost work")
	cmd.AddCommand(add, list, remove)
	return cmd
}
