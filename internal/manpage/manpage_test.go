package manpage

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
)

func TestHelpStaysText(t *testing.T) {
	nothing := func(*cobra.Command, []string) {}
	root := &cobra.Command{Use: "tool", Version: "v1.2.3"}
	run := &cobra.Command{
		Use: "run NAME…", Short: "Run it", Long: ".ignore leaves out C:\\tmp\n.git too\n'quoted' 100%s", Run: nothing,
	}
	run.Flags().StringP("size", "s", "8G", "a `SIZE` to book")
	run.Flags().Bool("secret", false, "")
	run.Flag("secret").Hidden = true
	root.AddCommand(run, &cobra.Command{Use: "inner", Hidden: true, Run: nothing})

	pages := Pages(root, time.Unix(0, 0))
	if names := slices.Sorted(maps.Keys(pages)); !slices.Equal(names, []string{"tool-run.1", "tool.1"}) {
		t.Errorf("the pages are %v", names)
	}
	all := pages["tool.1"] + pages["tool-run.1"]
	for _, want := range []string{
		`.TH TOOL\-RUN 1 1970-01-01 "tool v1.2.3"`, ".BR tool\\-run (1)\nRun it\n",
		"\n\\&.ignore leaves out C:\\etmp\n\\&.git too\n\\(aqquoted\\(aq 100%s\n",
		"\\fB\\-s, \\-\\-size\\fR \\fISIZE\\fR\na SIZE to book (default 8G)\n",
	} {
		if !strings.Contains(all, want) {
			t.Errorf("%q is not in:\n%s", want, all)
		}
	}
	if strings.Contains(all, "secret") || strings.Contains(all, "inner") {
		t.Errorf("something hidden is in:\n%s", all)
	}
}
