package forecast

import (
	"slices"
	"strings"
	"testing"
)

func TestMatch(t *testing.T) {
	pools := []Pool{
		{Name: "a-gpu", Repository: repo, Labels: []string{"linux", "x64", "GPU"}},
		{Name: "c", Repository: repo, Labels: []string{"linux", "x64"}},
		{Name: "b", Repository: "lab", Labels: []string{"linux", "arm64"}},
	}
	for range 2 {
		for _, c := range []struct{ repository, labels, want string }{
			{repo, "gpu LINUX", "a-gpu"},
			{"Lab/App", "x64", "c"},
			{repo, "linux", "b"},
			{repo, "gpu arm64", ""},
			{"lab/other", "arm64", "b"},
			{"lab/other", "x64", ""},
			{"other/lab", "linux", ""},
		} {
			if got, found := Match(pools, c.repository, strings.Fields(c.labels)); got.Name != c.want ||
				found != (c.want != "") {
				t.Errorf("%s in %s goes to %q, want %q", c.labels, c.repository, got.Name, c.want)
			}
		}
		slices.Reverse(pools)
	}
}
