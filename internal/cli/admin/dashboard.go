package admin

import (
	"context"
	"net/url"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ServeHere serves a dashboard for one user until ctx ends, and shows its link first.
type ServeHere func(ctx context.Context, user string, readOnly bool, show func(*pb.SignInLink) error) error

// DashboardCommand prints a sign-in link. founded reports whether this is the fleet's own home,
// where its collector runs.
func DashboardCommand(serve ServeHere, founded func() bool) *cobra.Command {
	var here, readOnly, lasting bool
	cmd := cli.Command("dashboard", "Print a link that signs a browser in to the dashboard",
		func(ctx context.Context, s *cli.Session) error {
			show := func(link *pb.SignInLink) error {
				err := s.Result(link, func(out *cli.Page) { out.Line("%s", link.GetUrl()) })
				as := s.Name()
				if readOnly {
					as += ", to look and not to act"
				}
				s.Remark("it signs one browser in as %s, if opened by %s", as, cli.Clock(link.GetExpiresAt()))
				switch u, _ := url.Parse(link.GetUrl()); {
				case here:
					s.Remark("serving it from this machine until Ctrl-C")
				case u != nil && !reachable(u.Host) && !founded():
					s.Remark("that address works only on the fleet's own machine; on any other, run `sublet dashboard --here`")
				}
				return err
			}
			if here {
				return serve(ctx, s.Name(), readOnly, show)
			}
			var link *pb.SignInLink
			var err error
			if lasting {
				link, err = s.LastingSignInLink(ctx)
			} else {
				link, err = s.SignInLink(ctx, readOnly)
			}
			if err != nil {
				return err
			}
			return show(link)
		})
	cmd.GroupID = cli.Operators
	cmd.Long = cmd.Short + ".\n\nOnly the link goes to stdout. " +
		"Whoever opens it first acts as you, so keep it as you would a password."
	cmd.Flags().BoolVar(&here, "here", false,
		"serve the dashboard from this machine, which reaches the fleet over the bus")
	cmd.Flags().BoolVar(&readOnly, "read-only", false, "let the browser change nothing, as for a screen on a wall")
	cmd.Flags().BoolVar(&lasting, "lasting", false,
		"with --read-only, outlast restarts, in which other accounts on the fleet's machine could capture it")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if lasting && (here || !readOnly) {
			return cli.Usage("--lasting is for a screen at the fleet's own dashboard; give --read-only, and no --here")
		}
		return nil
	}
	return cmd
}
