//go:build linux

package sandbox

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"syscall"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Probe finds the most that this machine can do, by trying. prepare makes the directories for a trial with these layers.
func Probe(shares []*pb.Share, prepare func(*pb.Confinement) (*pb.Launch, error)) *pb.Confinement {
	root, landlock := os.Geteuid() == 0, landlockVersion()
	most := &pb.Confinement{Uids: root, Namespaces: true, Landlock: landlock, Broker: landlock < landlockScopes, Shares: shares}
	failure := try(most, prepare)
	if failure == nil {
		return most
	}
	if !root {
		lack, fix := explain(failure)
		return &pb.Confinement{Lack: lack, Fix: fix}
	}
	less := proto.CloneOf(most)
	if less.Broker = false; most.GetBroker() && try(less, prepare) == nil {
		less.Lack, less.Fix = fmt.Sprintf("guests can reach abstract sockets that do not check their caller's uid (%v)", failure), "use Linux 5.14 or later"
		return less
	}
	less.Namespaces = false
	if err := try(less, prepare); err != nil {
		return &pb.Confinement{
			Lack: fmt.Sprintf("there are no namespaces (%v), and a uid alone fails too (%v)", failure, err),
			Fix:  "give the agent a SUBLET_HOME that every user can pass through to, such as /var/lib/sublet; in a container, allow it any uid",
		}
	}
	if landlock < landlockSockets {
		less.Lack = "without namespaces, guests can reach any socket that is open to every user"
		if landlock == 0 {
			less.Lack = "with neither namespaces nor Landlock, guests can reach any file or socket that is open to every user"
		}
		less.Fix = "run the agent outside a container, or give that CAP_SYS_ADMIN; or use a kernel with Landlock 9 or later"
	}
	return less
}

func explain(failure error) (lack, fix string) {
	const asRoot = "join with `sudo sublet join … --install`, which works on any kernel"
	set := func(name, value string) bool {
		text, _ := os.ReadFile("/proc/sys/" + name) // This kernel has no such setting.
		return string(bytes.TrimSpace(text)) == value
	}
	switch self, _ := os.Executable(); {
	case set("kernel/apparmor_restrict_unprivileged_userns", "1"):
		return "AppArmor keeps user namespaces from ordinary users", asRoot + "; or write `abi <abi/4.0>, profile sublet " + self +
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
