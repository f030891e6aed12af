package work

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
)

func forwardCommand() *cobra.Command {
	var local, remote uint16
	var anyAccount bool
	var cmd *cobra.Command
	cmd = cli.WorkCommand("forward NAME [PORT]", "Reach a guest's port from this machine, wherever the guest goes",
		func(ctx context.Context, s *cli.Session) error {
			port, err := s.FindPort(ctx, s.Args[0], remote)
			if err != nil {
				return err
			}
			if !anyAccount {
				port.Admit = ownAccount
			}
			chosen := cmd.Flags().Changed("local")
			if !chosen {
				local = port.Number
			}
			listener, err := listenLocally(local)
			if err != nil && !chosen {
				listener, err = listenLocally(0)
			}
			if err != nil {
				return fmt.Errorf("%w; choose another port with --local, or 0 for any", err)
			}
			if s.JSON {
				err = cli.WriteJSON(s.Stdout, map[string]any{
					"address": listener.Addr().String(), "name": port.Guest, "member": port.Member, "port": port.Number,
				}, "")
			} else {
				_, _ = fmt.Fprintf(s.Stderr, "forwarding to %s, now on %s; Ctrl-C ends it\n", port.Guest, port.Member)
				_, err = fmt.Fprintln(s.Stdout, listener.Addr())
			}
			if err != nil {
				return errors.Join(err, listener.Close())
			}
			err = port.Forward(ctx, listener,
				func(err error) { _, _ = fmt.Fprintln(s.Stderr, "sublet:", cli.Plain(err.Error())) })
			// Ctrl-C is its usual end.
			if errors.Is(err, context.Cause(ctx)) {
				return nil
			}
			return err
		})
	cmd.Long = cmd.Short + ".\n\nPORT is an index among its allotted ports (by default 0), the number of one of those, " +
		"or another port that the guest listens on."
	cmd.Flags().Uint16Var(&local, "local", 0,
		"the port to listen on at 127.0.0.1 (default: the guest's number if that is free, else any)")
	cmd.Flags().BoolVar(&anyAccount, "any-account", false,
		"let every account on this machine use the port; on Linux, only yours and root may otherwise")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if err := cli.Takes(cmd, args); err != nil || len(args) == 1 {
			return err
		}
		number, err := strconv.ParseUint(args[1], 10, 16)
		if remote = uint16(number); err != nil {
			return cli.Usage("%.80q is not a port; give a number up to 65535, and choose this machine's with --local", args[1])
		}
		return nil
	}
	return cmd
}

func listenLocally(port uint16) (*net.TCPListener, error) {
	return net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)})
}
