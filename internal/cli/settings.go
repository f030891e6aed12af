package cli

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ParseSettings reads and checks KEY=VALUE arguments.
func ParseSettings(args []string) (map[string]string, error) {
	values := map[string]string{}
	for _, arg := range args {
		name, value, ok := strings.Cut(arg, "=")
		if !ok {
			return nil, Usage("%.80q is not KEY=VALUE; write one such as hold=5s", arg)
		}
		values[strings.TrimSpace(name)] = value
	}
	if _, err := fleet.DefaultSettings().With(values); err != nil {
		return nil, Usage("%v", err)
	}
	return values, nil
}

func settingsCommand() *cobra.Command {
	cmd := command("settings", "List the fleet's settings, or change them with `settings set`", func(ctx context.Context, s *session) error {
		settings, err := s.Settings(ctx)
		if err != nil {
			return err
		}
		values := object(mapped(settings, func(s *pb.SettingView) field {
			// Numbers and truth values are JSON as they stand; durations stay text.
			if json.Valid([]byte(s.GetValue())) {
				return field{s.GetName(), json.RawMessage(s.GetValue())}
			}
			return field{s.GetName(), s.GetValue()}
		}))
		return s.result(values, func(out *page) {
			out.table("", append(heading("SETTING|VALUE|DEFAULT|MEANING"), mapped(settings, func(s *pb.SettingView) []string {
				return []string{s.GetName(), s.GetValue(), s.GetDefaultValue(), s.GetMeaning()}
			})...)...)
		})
	})
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return Usage("settings takes no argument; to change one, write `sublet settings set KEY=VALUE`")
		}
		return nil
	}
	var values map[string]string
	set := command("set KEY=VALUE…", "Change settings, all or none", func(ctx context.Context, s *session) error {
		return s.effects(s.Set(ctx, values))
	})
	set.PreRunE = func(_ *cobra.Command, args []string) (err error) {
		values, err = ParseSettings(args)
		return err
	}
	cmd.AddCommand(set)
	return cmd
}
