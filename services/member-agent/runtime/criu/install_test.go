//go:build linux

package criu

import (
	"strings"
	"testing"
)

func TestEachDistributionGetsItsOwnCommand(t *testing.T) {
	for release, want := range map[string]string{
		"ID=debian\n":                                   "run `sudo apt install criu`",
		"ID_LIKE=debian\nID=ubuntu\n":                   "run `sudo add-apt-repository ppa:criu/ppa",
		"ID=linuxmint\nID_LIKE=\"ubuntu debian\"\n":     "run `sudo add-apt-repository ppa:criu/ppa",
		"ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"":  "run `sudo dnf install criu`",
		"ID=opensuse-leap\nID_LIKE=\"suse opensuse\"\n": "run `sudo zypper install criu`",
		"": "build CRIU",
	} {
		if got := howToInstall(release); !strings.HasPrefix(got, want) {
			t.Errorf("%q is told to %s", release, got)
		}
	}
}
