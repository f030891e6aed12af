package admin

import (
	"context"
	"encoding/json"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func settingsCommand() *cobra.Command {
	cmd := cli.Command("settings", "List the fleet's settings, or change them with `settings set`",
		func(ctx context.Context, s *cli.Session) error {
			settings, err := s.Settings(ctx)
			if err != nil {
				return err
			}
			values := cli.Object(cli.Map(settings, func(s *pb.SettingView) [2]any {
				// Numbers and truth values are JSON as they stand; durations stay text.
				if json.Valid([]byte(s.GetValue())) {
					return [2]any{s.GetName(), json.RawMessage(s.GetValue())}
				}
				return [2]any{s.GetName(), s.GetValue()}
			}))
			return s.Result(values, func(out *cli.Page) {
				out.List("SETTING|VALUE|DEFAULT|MEANING", cli.Map(settings, func(s *pb.SettingView) []string {
					return []string{s.GetName(), s.GetValue(), s.GetDefaultValue(), s.GetMeaning()}
				}))
			})
		})
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return cli.Usage("settings takes no argument; to change one, write `sublet settings set KEY=VALUE`")
		}
		return nil
	}
	var values map[string]string
	set := cli.Command("set KEY=VALUE…", "Change settings, all or none", func(ctx context.Context, s *cli.Session) error {
		return s.Effects(s.Set(ctx, values))
	})
	set.PreRunE = func(_ *cobra.Command, args []string) (err error) {
		values, err = cli.ParseSettings(args)
		return err
	}
	cmd.AddCommand(set)
	return cmd
}
