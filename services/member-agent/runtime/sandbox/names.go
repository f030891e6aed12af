//go:build linux

package sandbox

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
)

// guestEntries has the lines of /etc/passwd and /etc/group for the guest. Without a name, ssh, git and Python's getpass
// refuse to run. Under an agent that is not root, the ids are the agent's.
func guestEntries(l *pb.Launch) map[string]string {
	ids, user, home := ownerOf(l), cmp.Or(l.GetSandbox().GetUser(), "owner"), l.GetSandbox().GetHome()
	if l.GetView() != nil {
		home = HomePath
	}
	return map[string]string{
		"/etc/passwd": fmt.Sprintf("%s:x:%d:%d:guest of sublet:%s:/bin/sh\n", user, ids.UID, ids.GID, home),
		"/etc/group":  fmt.Sprintf("%s:x:%d:\n", user, ids.GID),
	}
}

// nameGuest puts the guest's user and group first in its own copies of those files.
func nameGuest(l *pb.Launch) {
	for file, entry := range guestEntries(l) {
		known, _ := os.ReadFile(file) // Then there is nothing to mount on either.
		cover(file, entry+string(known))
	}
	if name, err := os.Hostname(); err == nil && l.GetNetwork() != nil {
		known, _ := os.ReadFile("/etc/hosts") // The same.
		if own := ownHosts(string(known), name, l.GetNetwork().GetRankAddress()); own != string(known) {
			cover("/etc/hosts", own)
		}
	}
}

// cover may fail, as most programs do without.
func cover(file, text string) {
	if copied := "/dev/." + filepath.Base(file); os.WriteFile(copied, []byte(text), 0o644) == nil {
		_ = unix.Mount(copied, file, "", unix.MS_BIND, "")
	}
}

// ownHosts has the machine's name stand for an address that the guest has, since gloo and others listen there.
// A rank's must be the one that the other ranks can reach.
func ownHosts(hosts, name, rankAddress string) string {
	var rest strings.Builder
	var names []string
	isName := func(word string) bool { return strings.EqualFold(word, name) }
	for line := range strings.Lines(hosts) {
		entry, _, _ := strings.Cut(line, "#")
		words := strings.Fields(entry)
		if !slices.ContainsFunc(words, isName) {
			rest.WriteString(line)
			continue
		}
		if address, _ := netip.ParseAddr(words[0]); address.IsLoopback() && rankAddress == "" {
			return hosts
		}
		if slices.Contains(words, "localhost") {
			rest.WriteString(strings.Join(slices.DeleteFunc(words, isName), " ") + "\n")
		} else if names == nil {
			// The full name stays first, which is how programs learn it.
			names = words[1:]
		}
	}
	return network.Address(rankAddress) + " " + cmp.Or(strings.Join(names, " "), name) + "\n" + rest.String()
}
