// Package caller tells which of this machine's accounts has connected over loopback.
package caller

import (
	"os"
	"path"
	"strconv"
	"strings"
)

// usualUIDMin is the first uid that is given to a person, unless login.defs says otherwise.
const usualUIDMin = 1000

// IsSystem reports whether a uid is root's or a service's, and so no person's.
func IsSystem(uid int) bool {
	defs, _ := os.ReadFile("/etc/login.defs") // Then the usual bound holds.
	passwd, _ := os.ReadFile("/etc/passwd")   // Then the uid alone decides.
	return isSystem(uid, string(defs), string(passwd))
}

func isSystem(uid int, defs, passwd string) bool {
	if uid < uidMin(defs) {
		return true
	}
	// Many guides make a service's account with an ordinary uid, and keep it from logging in.
	for line := range strings.Lines(passwd) {
		if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) == 7 && fields[2] == strconv.Itoa(uid) {
			return path.Base(fields[6]) == "nologin" || path.Base(fields[6]) == "false"
		}
	}
	// Here systemd notes each uid that it has lent to a service with DynamicUser.
	_, err := os.Lstat("/run/systemd/dynamic-uid/" + strconv.Itoa(uid))
	return err == nil
}

func uidMin(defs string) int {
	for line := range strings.Lines(defs) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == "UID_MIN" {
			if least, err := strconv.Atoi(words[1]); err == nil {
				return least
			}
		}
	}
	return usualUIDMin
}
