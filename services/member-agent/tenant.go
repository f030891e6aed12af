//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// Guests' uids lie above those of people, subordinate ranges and systemd's containers, and below 2^31, where programs go wrong.
const firstUID, uidCount = 0x7000_0000, 0x0800_0000

// tenant is how one user's work runs on this member.
type tenant struct {
	user, home string
	// userHome is the HOME of the user's other work, where home is a setup's.
	userHome string
	// login is the owner's account, where that is not the agent's.
	login string
	// owner is nil unless the agent is root, and so can give files away.
	owner  *content.Owner
	groups []uint32
	// confinement is nil for the owner's own work.
	confinement *pb.Confinement
}

// privilege allows a nil t, which is the owner's where their work is confined like anyone's.
func (t *tenant) privilege() pb.Privilege {
	switch {
	case t == nil || t.confinement != nil:
		return pb.Privilege_PRIVILEGE_CONFINED
	case t.owner != nil && t.owner.UID == 0:
		return pb.Privilege_PRIVILEGE_ROOT
	}
	return pb.Privilege_PRIVILEGE_ACCOUNT
}

func (a *agent) homes() string { return filepath.Join(a.Dir, "homes") }

// tenant refuses others' work on a member that cannot confine, whatever the leader says.
func (a *agent) tenant(spec *pb.Spec) (t tenant, err error) {
	user := spec.GetUser()
	if err := cmp.Or(fleet.CheckName(user), fleet.CheckName(cmp.Or(spec.GetPool(), user))); err != nil {
		return t, fmt.Errorf("has no user: %w", err)
	}
	// A pool runs whatever is pushed to its repository, so it is a tenant of its own, and never the owner.
	if spec.GetPool() != "" {
		user += "." + spec.GetPool()
	}
	// It must not share a HOME with what runs unconfined. No name has this character.
	if spec.GetDemoted() {
		user += "+confined"
	}
	switch {
	case user == a.Owner && a.ownersOwn != nil:
		t = *a.ownersOwn
	case !fleet.Confines(a.confinement):
		return t, errors.New("could not start: this member cannot confine, and takes only its owner's work")
	default:
		t.confinement = a.confinement
	}
	t.user, t.home = user, filepath.Join(a.homes(), user, "home")
	a.housing.Lock()
	defer a.housing.Unlock()
	if t.confinement.GetUids() {
		t.owner = a.uidFor(user)
	}
	if err := errors.Join(os.MkdirAll(t.home, 0o700), t.takeOver(t.home)); err != nil {
		return t, fmt.Errorf("could not be given a HOME: %w", err)
	}
	return t, nil
}

// uidFor keeps a user's uid as the group of their home's gate. A new one is drawn from the member's path too, so that two members of one machine differ.
func (a *agent) uidFor(user string) *content.Owner {
	taken := map[uint32]string{}
	gates, _ := os.ReadDir(a.homes()) // Then none is taken.
	for _, gate := range gates {
		if info, err := gate.Info(); err == nil && content.OwnerOf(info).GID-firstUID < uidCount {
			if taken[content.OwnerOf(info).GID] = gate.Name(); gate.Name() == user {
				return &content.Owner{UID: content.OwnerOf(info).GID, GID: content.OwnerOf(info).GID}
			}
		}
	}
	for n := crc32.ChecksumIEEE([]byte(a.Dir + "/" + user)); ; n++ {
		if uid := firstUID + n%uidCount; taken[uid] == "" {
			return &content.Owner{UID: uid, GID: uid}
		}
	}
}

// takeOver makes a directory the tenant's. Its parent is a gate that stays root's and lets only the tenant through,
// since the directory's own mode is the guest's to choose.
func (t tenant) takeOver(dir string) error {
	if t.owner == nil {
		return nil
	}
	if info, err := os.Lstat(dir); err == nil && content.OwnerOf(info) == *t.owner {
		return nil
	}
	gate := filepath.Dir(dir)
	if err := errors.Join(os.MkdirAll(gate, 0o700), os.Chown(gate, 0, int(t.owner.GID)), os.Chmod(gate, 0o710)); err != nil {
		return err
	}
	if err := content.Give(dir, *t.owner); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// enclose says who a launch runs as, and in what. tmp is emptied if fresh is set.
func (t tenant) enclose(l *pb.Launch, tmp string, fresh bool, hidden []string) error {
	if t.owner != nil {
		l.Uid, l.Gid, l.Groups = t.owner.UID, t.owner.GID, t.groups
	}
	if t.confinement == nil {
		return nil
	}
	l.Sandbox = &pb.Sandbox{Confinement: t.confinement, User: t.user, Home: t.home, Tmp: tmp, Hidden: hidden}
	if !fresh {
		return nil
	}
	// The sandbox makes mount points in it while still privileged, so no link of an earlier guest's may be there.
	if err := errors.Join(content.RemoveAll(tmp), os.Mkdir(tmp, 0o700)); err != nil {
		return err
	}
	return t.takeOver(tmp)
}

// findConfinement settles, once, how the owner's work and others' run here.
func (a *agent) findConfinement(ctx context.Context) error {
	trial := filepath.Join(a.Dir, "trial")
	open := sandbox.Open{Shares: a.Shares, Ports: a.SharedPorts, AllPorts: a.SharesAllPorts}
	a.confinement = sandbox.Probe(open, func(c *pb.Confinement) (*pb.Launch, error) {
		t, l := tenant{user: "trial", home: filepath.Join(trial, "home"), confinement: c}, &pb.Launch{Path: filepath.Join(trial, "work")}
		if c.GetUids() {
			t.owner = &content.Owner{UID: firstUID + uidCount, GID: firstUID + uidCount}
		}
		if !c.GetNamespaces() {
			a.letThrough()
		}
		return l, errors.Join(os.MkdirAll(t.home, 0o700), os.MkdirAll(l.GetPath(), 0o700), t.takeOver(t.home), t.takeOver(l.GetPath()),
			t.enclose(l, filepath.Join(trial, "tmp"), true, a.Private))
	})
	if a.confinement.Lack = brief(a.confinement.GetLack()); !fleet.Confines(a.confinement) {
		a.Log.Warn("this member cannot confine guests, so it takes only its owner's work", "why", a.confinement.GetLack(), "fix", a.confinement.GetFix())
	}
	if a.ownersOwn = (&tenant{}); os.Geteuid() == 0 {
		a.ownersOwn.owner = &content.Owner{}
		_ = os.MkdirAll(sandbox.Root, 0o755) // Without it, each of the owner's guests needs a stand-in for /run.
	}
	if a.Login != "" {
		if err := a.findLogin(ctx); err != nil {
			return err
		}
	}
	return content.RemoveAll(trial)
}

// letThrough lets other uids pass through the agent's own directories, without listing them.
func (a *agent) letThrough() {
	for _, dir := range []string{a.homes(), a.directories()} {
		for ; slices.ContainsFunc(a.Private, func(top string) bool { return home.Within(top, dir) }); dir = filepath.Dir(dir) {
			if info, err := os.Stat(dir); err == nil {
				_ = os.Chmod(dir, info.Mode().Perm()|0o011) // Whoever needs the way finds out.
			}
		}
	}
}

// findLogin asks id, which knows accounts from LDAP and the like as a static binary cannot.
func (a *agent) findLogin(ctx context.Context) error {
	var ids [][]uint32
	for _, flag := range []string{"-u", "-g", "-G"} {
		output, err := exec.CommandContext(ctx, "id", flag, "--", a.Login).Output()
		var numbers []uint32
		for word := range strings.FieldsSeq(string(output)) {
			if n, err := strconv.ParseUint(word, 10, 32); err == nil {
				numbers = append(numbers, uint32(n))
			}
		}
		if ids = append(ids, numbers); err != nil || len(numbers) == 0 {
			return fmt.Errorf("this machine has no account %.80q for the owner's work to run as; name one with --run-as", a.Login)
		}
	}
	switch uid := ids[0][0]; {
	case int(uid) == os.Geteuid():
		return nil
	case os.Geteuid() != 0:
		return fmt.Errorf("only an agent that is root can run the owner's work as %s; leave --run-as out", a.Login)
	}
	a.letThrough()
	a.loginUID = ids[0][0]
	a.ownersOwn = &tenant{login: a.Login, owner: &content.Owner{UID: ids[0][0], GID: ids[1][0]}, groups: ids[2]}
	reach := exec.CommandContext(ctx, "/bin/sh", "-c", ":")
	reach.Dir, reach.SysProcAttr = a.homes(), &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: ids[0][0], Gid: ids[1][0], Groups: ids[2]}}
	if reach.Run() == nil {
		return nil
	}
	const fix = "join with --install, or set SUBLET_HOME=/var/lib/sublet"
	if !fleet.Confines(a.confinement) {
		return fmt.Errorf("the account %s cannot reach %s and this member cannot confine, so no work could run here; %s", a.Login, a.Dir, fix)
	}
	a.ownersOwn = nil
	a.Log.Warn("the owner's account cannot reach the agent's directory, so the owner's work is confined like anyone's; "+fix, "account", a.Login, "directory", a.Dir)
	return nil
}
