//go:build linux

package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// Guests' uids lie above those of people, subordinate ranges and systemd's containers, and below 2^31,
// where programs go wrong.
const firstUID, uidCount = 0x7000_0000, 0x0800_0000

// trialUID is no user's.
const trialUID = firstUID + uidCount

// Users says how each user's work runs on this member. Its lock is held while one is given a uid and a HOME.
type Users struct {
	// Dir is the member's. Private directories, which include it, are hidden from confined guests.
	Dir     string
	Private []string
	// Owner is the user whose work runs unconfined, and Login the account that it runs as, if not the agent's own.
	Owner, Login string
	// UnixAccounts is as in Confinement, which has it only where there are namespaces.
	UnixAccounts bool
	Log          *slog.Logger

	// Probe sets the rest. LoginUID is zero unless Login is another account.
	Confinement *pb.Confinement
	LoginUID    uint32
	// ownersOwn is nil if the owner's work is confined too.
	ownersOwn *user
	accounts  map[string]account
	sync.Mutex
}

// OwnerPrivilege is what the owner's work runs with.
func (us *Users) OwnerPrivilege() pb.Privilege { return us.ownersOwn.privilege() }

// TakeOver gives a directory to the account that a spec runs as, as must be done before anything is written to it or
// run in it. It returns nil if that is the agent's own.
func (us *Users) TakeOver(spec *pb.Spec, dir string) (*content.Owner, error) {
	u, err := us.of(spec)
	if err == nil {
		err = directoryError(u.takeOver(dir))
	}
	return u.owner, err
}

// Confines reports whether a spec's commands run in a sandbox here.
func (us *Users) Confines(spec *pb.Spec) (bool, error) {
	u, err := us.of(spec)
	return u.confinement != nil, err
}

func directoryError(err error) error {
	if err != nil {
		return fmt.Errorf("could not be given its directory: %w", err)
	}
	return nil
}

// user is how one user's work runs on this member.
type user struct {
	name, home string
	// userHome is the HOME of the user's other work, where home is a setup's.
	userHome string
	// login is the owner's account, where that is not the agent's.
	login string
	// owner is nil unless the agent is root, and so can give files away.
	owner  *content.Owner
	groups []uint32
	// gid is that of its processes, if not its directories'.
	gid uint32
	// confinement is nil for the owner's own work.
	confinement *pb.Confinement
}

// privilege allows a nil u, which is the owner's where their work is confined like anyone's.
func (u *user) privilege() pb.Privilege {
	switch {
	case u == nil || u.confinement != nil:
		return pb.Privilege_PRIVILEGE_CONFINED
	case u.owner != nil && u.owner.UID == 0:
		return pb.Privilege_PRIVILEGE_ROOT
	}
	return pb.Privilege_PRIVILEGE_ACCOUNT
}

func (us *Users) homes() string { return filepath.Join(us.Dir, disk.Homes) }

// of refuses others' work on a member that cannot confine, whatever the leader says.
func (us *Users) of(spec *pb.Spec) (u user, err error) {
	name := spec.GetUser()
	if err := cmp.Or(fleet.CheckName(name), fleet.CheckName(cmp.Or(spec.GetPool(), name))); err != nil {
		return u, fmt.Errorf("has no user: %w", err)
	}
	// A pool runs whatever is pushed to its repository, so it is a user of its own, and never the owner.
	if spec.GetPool() != "" {
		name += "." + spec.GetPool()
	}
	// It must not share a HOME with what runs unconfined. No name has this character.
	if spec.GetDemoted() {
		name += "+confined"
	}
	switch {
	case name == us.Owner && us.ownersOwn != nil:
		u = *us.ownersOwn
	case !fleet.Confines(us.Confinement):
		return u, errors.New("could not start: this member cannot confine, and takes only its owner's work")
	default:
		u.confinement = us.Confinement
	}
	u.name, u.home = name, filepath.Join(us.homes(), name, "home")
	us.Lock()
	defer us.Unlock()
	if u.confinement.GetUids() {
		u.owner = us.uidFor(name)
	}
	if u.confinement.GetUnixAccounts() && spec.GetUnixAccount() != "" {
		us.assume(&u, spec.GetUnixAccount())
	}
	if err := u.makeDir(u.home); err != nil {
		return u, fmt.Errorf("could not be given a HOME: %w", err)
	}
	return u, nil
}

// uidFor keeps a user's uid as the group of their home's gate. A new one is drawn from the member's path too,
// so that two members of one machine differ.
func (us *Users) uidFor(user string) *content.Owner {
	taken := map[uint32]string{}
	gates, _ := os.ReadDir(us.homes()) // Then none is taken.
	for _, gate := range gates {
		if info, err := gate.Info(); err == nil && content.OwnerOf(info).GID-firstUID < uidCount {
			if taken[content.OwnerOf(info).GID] = gate.Name(); gate.Name() == user {
				return &content.Owner{UID: content.OwnerOf(info).GID, GID: content.OwnerOf(info).GID}
			}
		}
	}
	for n := crc32.ChecksumIEEE([]byte(us.Dir + "/" + user)); ; n++ {
		if uid := firstUID + n%uidCount; taken[uid] == "" {
			return &content.Owner{UID: uid, GID: uid}
		}
	}
}

// takeOver makes a directory the user's. Its parent is a gate that stays root's and lets only the user through,
// since the directory's own mode is the guest's to choose.
func (u user) takeOver(dir string) error {
	if u.owner == nil {
		return nil
	}
	if info, err := os.Lstat(dir); err == nil && content.OwnerOf(info) == *u.owner {
		return nil
	}
	gate := filepath.Dir(dir)
	if err := errors.Join(os.MkdirAll(gate, 0o700), os.Chown(gate, 0, int(u.owner.GID)),
		os.Chmod(gate, 0o710)); err != nil {
		return err
	}
	if err := content.Give(dir, *u.owner); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// enclose says who a launch runs as, and in what.
func (u user) enclose(l *pb.Launch, tmp string, hidden []string) {
	if u.owner != nil {
		l.Uid, l.Gid, l.Groups = u.owner.UID, cmp.Or(u.gid, u.owner.GID), u.groups
	}
	if u.confinement != nil {
		l.Sandbox = &pb.Sandbox{Confinement: u.confinement, User: u.name, Home: u.home, Tmp: tmp, Hidden: hidden}
	}
}

// makeDir gives the user a directory, which may be there already.
func (u user) makeDir(dir string) error { return errors.Join(os.MkdirAll(dir, 0o700), u.takeOver(dir)) }

// makeTmp empties the directory. The sandbox makes mount points in it while still privileged, so no link of an earlier
// guest's may be there.
func (u user) makeTmp(dir string) error {
	if err := content.RemoveAll(dir); err != nil {
		return err
	}
	return u.makeDir(dir)
}

// Probe settles, once, how the owner's work and others' run here.
func (us *Users) Probe(ctx context.Context, open sandbox.Open) error {
	trial := filepath.Join(us.Dir, "trial")
	us.Confinement = sandbox.Probe(open, func(c *pb.Confinement) (*pb.Launch, error) {
		u, l := user{name: "trial", home: filepath.Join(trial, "home"), confinement: c},
			&pb.Launch{Path: filepath.Join(trial, "work")}
		if c.GetUids() {
			u.owner = &content.Owner{UID: trialUID, GID: trialUID}
		}
		if !c.GetNamespaces() {
			us.letThrough()
		}
		u.enclose(l, filepath.Join(trial, "tmp"), us.Private)
		return l, errors.Join(u.makeDir(u.home), u.makeDir(l.GetPath()), u.makeTmp(l.GetSandbox().GetTmp()))
	})
	// Without namespaces, an account would open all its files to the guest, and not only those in the shares.
	us.Confinement.UnixAccounts = us.UnixAccounts && us.Confinement.GetUids() && us.Confinement.GetNamespaces()
	if us.UnixAccounts && !us.Confinement.GetUnixAccounts() {
		us.Log.Warn("--unix-accounts has no effect, since this member can make no namespaces")
	}
	if us.Confinement.Lack = reconcile.Brief(us.Confinement.GetLack()); !fleet.Confines(us.Confinement) {
		us.Log.Warn("this member cannot confine guests, so it takes only its owner's work",
			"why", us.Confinement.GetLack(), "fix", us.Confinement.GetFix())
	}
	if us.ownersOwn = (&user{}); os.Geteuid() == 0 {
		us.ownersOwn.owner = &content.Owner{}
		_ = os.MkdirAll(sandbox.Root, 0o755) // Without it, each of the owner's guests needs a stand-in for /run.
	}
	if us.Login != "" {
		if err := us.findLogin(ctx); err != nil {
			return err
		}
	}
	return content.RemoveAll(trial)
}

// letThrough lets other uids pass through the agent's own directories, without listing them.
func (us *Users) letThrough() {
	for _, dir := range []string{us.homes(), filepath.Join(us.Dir, disk.Directories)} {
		for ; slices.ContainsFunc(us.Private,
			func(top string) bool { return home.Within(top, dir) }); dir = filepath.Dir(dir) {
			if info, err := os.Stat(dir); err == nil {
				_ = os.Chmod(dir, info.Mode().Perm()|0o011) // Whoever needs the way finds out.
			}
		}
	}
}

func (us *Users) findLogin(ctx context.Context) error {
	login, ok := findAccount(ctx, us.Login)
	if !ok {
		return fmt.Errorf("this machine has no account %.80q for the owner's work to run as; name one with --run-as",
			us.Login)
	}
	switch {
	case int(login.uid) == os.Geteuid():
		return nil
	case os.Geteuid() != 0:
		return fmt.Errorf("only an agent that is root can run the owner's work as %s; leave --run-as out", us.Login)
	}
	us.letThrough()
	us.LoginUID = login.uid
	us.ownersOwn = &user{login: us.Login, owner: &content.Owner{UID: login.uid, GID: login.gid}, groups: login.groups}
	reach := exec.CommandContext(ctx, "/bin/sh", "-c", ":")
	reach.Dir, reach.SysProcAttr = us.homes(),
		&syscall.SysProcAttr{Credential: &syscall.Credential{Uid: login.uid, Gid: login.gid, Groups: login.groups}}
	if reach.Run() == nil {
		return nil
	}
	const fix = "join with --install, or set SUBLET_HOME=/var/lib/sublet"
	if !fleet.Confines(us.Confinement) {
		return fmt.Errorf("the account %s cannot reach %s and this member cannot confine, so no work could run here; %s",
			us.Login, us.Dir, fix)
	}
	us.ownersOwn = nil
	us.Log.Warn("the owner's account cannot reach the agent's directory, so the owner's work is confined like anyone's; "+
		fix, "account", us.Login, "directory", us.Dir)
	return nil
}
