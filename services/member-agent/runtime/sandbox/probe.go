//go:build linux

package sandbox

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"syscall"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Open is what an owner has opened to guests.
type Open struct {
	Shares []*pb.Share
	// Ports are of the machine's loopback. With AllPorts, guests run in the machine's own network.
	Ports    []uint32
	AllPorts bool
}

// Probe finds the most that this machine can do, by trying.
// prepare makes the directories for a trial with these layers.
func Probe(open Open, prepare func(*pb.Confinement) (*pb.Launch, error)) *pb.Confinement {
	const orShare = "; or if guests may reach its loopback and each other, start the agent with --share-port all"
	c := &pb.Confinement{Uids: os.Geteuid() == 0, Namespaces: true, Landlock: landlockVersion(), Shares: open.Shares}
	var noNetwork error
	if !open.AllPorts {
		c.Network, c.SharedPorts = true, open.Ports
		if noNetwork = try(c, prepare); noNetwork == nil {
			return c
		}
		c.Network, c.SharedPorts, c.NeedsNetwork = false, nil, true
	}
	failure := try(c, prepare)
	switch {
	case failure == nil && c.GetNeedsNetwork():
		c.Lack = fmt.Sprintf("guests would reach its loopback, as they can be given no network (%v)", noNetwork)
		c.Fix = "load the module veth, or give its container CAP_NET_ADMIN and CAP_NET_RAW" + orShare
		return c
	case failure == nil && c.GetLandlock() < landlockScopes:
		c.Lack = "in the machine's network, guests can reach abstract sockets such as an X server's"
		c.Fix = "share single ports and not all, or use Linux 6.12 or later with Landlock"
		return c
	case failure == nil:
		return c
	case !c.GetUids():
		lack, fix := explain(failure)
		return &pb.Confinement{Lack: lack, Fix: fix}
	}
	c.Namespaces = false
	if err := try(c, prepare); err != nil {
		return &pb.Confinement{
			Lack: fmt.Sprintf("there are no namespaces (%v), and a uid alone fails too (%v)", failure, err),
			Fix: "give the agent a SUBLET_HOME that every user can pass through to, such as /var/lib/sublet; " +
				"in a container, allow it any uid",
		}
	}
	switch {
	case c.GetNeedsNetwork():
		c.Lack = "without namespaces, guests would reach its loopback and each other"
		c.Fix = "run the agent outside a container" + orShare
	case c.GetLandlock() < landlockSockets:
		c.Lack = "without namespaces, guests can reach any socket that is open to every user"
		if c.GetLandlock() == 0 {
			c.Lack = "with neither namespaces nor Landlock, guests can reach any file or socket that is open to every user"
		}
		c.Fix = "run the agent outside a container, or give that CAP_SYS_ADMIN; or use a kernel with Landlock 9 or later"
	}
	return c
}

func explain(failure error) (lack, fix string) {
	const asRoot = "join with `sudo sublet join … --install`, which works on any kernel"
	set := func(name, value string) bool {
		text, _ := os.ReadFile("/proc/sys/" + name) // This kernel has no such setting.
		return string(bytes.TrimSpace(text)) == value
	}
	switch self, _ := os.Executable(); {
	case set("kernel/apparmor_restrict_unprivileged_userns", "1"):
		return "AppArmor keeps user namespaces from ordinary users",
			asRoot + "; or write `abi <abi/4.0>, profile sublet " + self +
				" flags=(unconfined) { userns, }` to /etc/apparmor.d/sublet, reload apparmor and restart the agent"
	case set("kernel/unprivileged_userns_clone", "0"):
		return "user namespaces are turned off", asRoot + "; or set kernel.unprivileged_userns_clone=1"
	case set("user/max_user_namespaces", "0"):
		return "user namespaces are turned off", asRoot + "; or raise user.max_user_namespaces"
	}
	return "the agent is not root, and " + failure.Error(), asRoot
}

func try(c *pb.Confinement, prepare func(*pb.Confinement) (*pb.Launch, error)) error {
	l, err := prepare(c)
	if err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	l.Command = []string{"/bin/sh", "-c", `: >file && : >"$0/file"`, l.GetSandbox().GetHome()}
	if c.GetNetwork() {
		l.Network = &pb.Network{SharedPorts: c.GetSharedPorts(), Trial: true}
	}
	pid, news, err := Start(l, []uintptr{null.Fd(), null.Fd(), null.Fd()})
	if err != nil {
		return fmt.Errorf("its sandbox failed: %w", err)
	}
	var last *pb.SandboxNews
	Follow(news, func(item *pb.SandboxNews) { last = item })
	for err = syscall.EINTR; errors.Is(err, syscall.EINTR); {
		_, err = syscall.Wait4(pid, nil, 0, nil)
	}
	switch {
	case last.GetFailure() != "":
		return errors.New(last.GetFailure())
	case last.GetStatus() != 0:
		return errors.New("a guest cannot write to its own directories")
	}
	return err
}
