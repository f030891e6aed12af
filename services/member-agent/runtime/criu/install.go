//go:build linux

package criu

import (
	"os"
	"strings"
)

// installCommands is by a distribution's ID or ID_LIKE. Ubuntu's own CRIU is old or missing.
var installCommands = map[string]string{
	"ubuntu": "sudo add-apt-repository ppa:criu/ppa && sudo apt install criu",
	"debian": "sudo apt install criu",
	"fedora": "sudo dnf install criu",
	"rhel":   "sudo dnf install criu",
	"suse":   "sudo zypper install criu",
	"arch":   "sudo pacman -S criu",
}

const fromSource = "build CRIU 4.2 or later as https://criu.org/Installation says"

func osRelease() string {
	text, _ := os.ReadFile("/etc/os-release") // Then no command is known.
	return string(text)
}

// howToInstall is the next step on the distribution that an os-release file describes.
func howToInstall(release string) string {
	fields := map[string]string{}
	for line := range strings.Lines(release) {
		name, value, _ := strings.Cut(line, "=")
		fields[name] = strings.Trim(value, "\"'\n")
	}
	for id := range strings.FieldsSeq(fields["ID"] + " " + fields["ID_LIKE"]) {
		if command := installCommands[id]; command != "" {
			return "run `" + command + "` or, if that is too old, " + fromSource + "; then restart the agent"
		}
	}
	return fromSource + ", and restart the agent"
}
