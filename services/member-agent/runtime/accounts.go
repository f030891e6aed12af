//go:build linux

package runtime

import (
	"context"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// Ids below firstPerson are the system's, such as those of shadow and docker, but for the group users.
	firstPerson, usersGroup = 1000, 100

	accountKeptFor, accountWithin = time.Minute, 10 * time.Second
)

// account is a Unix account of the member's machine.
type account struct {
	uid, gid uint32
	groups   []uint32
	asked    time.Time
}

// findAccount asks id, which knows accounts from LDAP and the like as a static binary cannot.
func findAccount(ctx context.Context, name string) (a account, found bool) {
	var ids [][]uint32
	for _, flag := range []string{"-u", "-g", "-G"} {
		output, err := exec.CommandContext(ctx, "id", flag, "--", name).Output()
		var numbers []uint32
		for word := range strings.FieldsSeq(string(output)) {
			if n, err := strconv.ParseUint(word, 10, 32); err == nil {
				numbers = append(numbers, uint32(n))
			}
		}
		if ids = append(ids, numbers); err != nil || len(numbers) == 0 {
			return a, false
		}
	}
	return account{uid: ids[0][0], gid: ids[1][0], groups: ids[2]}, true
}

func systemGroup(gid uint32) bool { return gid < firstPerson && gid != usersGroup }

// assume has a confined user run as a person's account, if this machine has it. Their directories keep their own
// group, which is what lets only them through the gates.
func (us *Users) assume(u *user, name string) {
	a := us.accounts[name]
	if time.Since(a.asked) > accountKeptFor {
		ctx, cancel := context.WithTimeout(context.Background(), accountWithin)
		defer cancel()
		// A directory service that is away must not take a running guest's files from it.
		if now, found := findAccount(ctx, name); found && now.uid >= firstPerson && !systemGroup(now.gid) {
			a = now
		} else if a.asked.IsZero() {
			us.Log.Warn("this machine has no person's account of that name, so the guest has a uid of its own",
				"user", u.name, "account", name)
		}
		if a.asked = time.Now(); us.accounts == nil {
			us.accounts = map[string]account{}
		}
		us.accounts[name] = a
	}
	if a.uid != 0 {
		u.groups = append(slices.DeleteFunc(slices.Clone(a.groups), systemGroup), u.owner.GID)
		u.owner.UID, u.gid = a.uid, a.gid
	}
}
