//go:build linux

package sandbox

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/guesttest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
)

const (
	asSupervisor = "--as-supervisor"
	guestUID     = 0x7fff_0000
)

// tester is this binary, where any uid can run it.
var tester string

func TestMain(m *testing.M) {
	guesttest.Dispatch()
	var err error
	switch os.Args[len(os.Args)-1] {
	case Argument:
		Main()
	case asSupervisor:
		err = keep()
	default:
		err = runTests(m)
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runTests(m *testing.M) error {
	dir, err := os.MkdirTemp("", "sublet-bin-")
	if err != nil {
		return err
	}
	if tester, err = guesttest.Install(dir); err == nil && m.Run() != 0 {
		err = errors.New("tests failed")
	}
	return errors.Join(err, os.RemoveAll(dir))
}

// keep stands in for a supervisor, in a process of its own so that it can have another uid.
// It fails unless the command succeeds.
func keep() error {
	l := &pb.Launch{}
	data, err := io.ReadAll(os.Stdin)
	if err = errors.Join(err, proto.Unmarshal(data, l)); err != nil {
		return err
	}
	// Only a pipe's owner may open it again as /dev/stdout.
	output, guests, err := os.Pipe()
	if err == nil && l.GetUid() != 0 {
		err = guests.Chown(int(l.GetUid()), int(l.GetGid()))
	}
	if err != nil {
		return err
	}
	if runtime.LockOSThread(); NeedsStage(l) {
		if _, err := NewStage(l); err != nil {
			return err
		}
	}
	if l.GetNetwork() != nil {
		own, err := network.Open(l.GetNetwork())
		if err != nil {
			return err
		}
		if err := own.Enter(); err != nil {
			return err
		}
	}
	pid, news, err := Start(l, []uintptr{0, guests.Fd(), guests.Fd()})
	if err = errors.Join(err, guests.Close()); err != nil {
		return err
	}
	_, errCopy := io.Copy(os.Stdout, output)
	var last *pb.SandboxNews
	Follow(news, func(item *pb.SandboxNews) { last = item })
	_, _ = syscall.Wait4(pid, nil, 0, nil) // The news have said how it ended.
	switch status := syscall.WaitStatus(last.GetStatus()); {
	case last.GetFailure() != "":
		return errors.New(last.GetFailure())
	case status.Signaled():
		return fmt.Errorf("ended by %v", status.Signal())
	case status.ExitStatus() != 0:
		return fmt.Errorf("ended with %d", status.ExitStatus())
	}
	return errCopy
}

// machine is a directory with a guest's own directories in it.
// Its supervisor is root only if the guest is to have a uid of its own.
type machine struct {
	t          *testing.T
	dir        string
	supervisor *syscall.Credential
	launch     *pb.Launch
}

func newMachine(t *testing.T, layers *pb.Confinement) *machine {
	t.Parallel()
	if layers.GetUids() && os.Geteuid() != 0 {
		t.Skip("separate uids need root")
	}
	if have := landlockVersion(); have < layers.GetLandlock() {
		t.Skipf("this kernel has Landlock %d", have)
	}
	// A test's own directory has too long a path for sockets.
	dir, err := os.MkdirTemp("", "sublet-box-")
	m := &machine{t: t, dir: dir, supervisor: guesttest.Ordinary()}
	m.must(errors.Join(err, os.Chmod(dir, 0o755)))
	t.Cleanup(func() { m.must(content.RemoveAll(dir)) })
	box := &pb.Sandbox{Confinement: proto.CloneOf(layers), User: "alice", Home: m.mkdir("home"), Tmp: m.mkdir("tmp")}
	m.launch = &pb.Launch{Path: m.mkdir("work"), Sandbox: box, Env: []string{
		"PATH=/usr/bin:/bin", "HOME=" + box.GetHome(), "TMPDIR=" + box.GetTmp(),
	}}
	if layers.GetNamespaces() {
		m.launch.Env[2] = "TMPDIR=/tmp"
	}
	if layers.GetNetwork() {
		m.launch.Network = &pb.Network{}
	}
	if layers.GetUids() {
		m.supervisor, m.launch.Uid, m.launch.Gid = nil, guestUID, guestUID
	}
	m.share(filepath.Dir(tester), false)
	return m
}

func (m *machine) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

// mkdir makes a directory that any uid may write to, with a file in it that any may read.
func (m *machine) mkdir(name string) string {
	m.t.Helper()
	path := filepath.Join(m.dir, name)
	m.must(errors.Join(os.Mkdir(path, 0o777), os.Chmod(path, 0o777), os.WriteFile(path+"/file", nil, 0o644),
		os.Chmod(path+"/file", 0o644)))
	return path
}

func (m *machine) share(path string, writable bool) {
	c := m.launch.GetSandbox().GetConfinement()
	c.Shares = append(c.Shares, &pb.Share{Path: path, Writable: writable})
}

// run returns what the command printed, followed by how it ended if that was badly.
func (m *machine) run(command ...string) string {
	m.t.Helper()
	m.launch.Command = command
	data, err := proto.Marshal(m.launch)
	m.must(err)
	supervisor := exec.CommandContext(m.t.Context(), tester, asSupervisor)
	supervisor.Stdin, supervisor.Dir, supervisor.SysProcAttr =
		bytes.NewReader(data), m.dir, &syscall.SysProcAttr{Credential: m.supervisor}
	if sys := supervisor.SysProcAttr; (m.launch.GetNetwork() != nil || NeedsStage(m.launch)) && m.launch.GetUid() == 0 {
		if InUserNamespace(sys, slices.Concat(network.Capabilities, MountCapabilities)...); m.supervisor != nil {
			sys.UidMappings = []syscall.SysProcIDMap{{ContainerID: guesttest.Nobody, HostID: guesttest.Nobody, Size: 1}}
			sys.GidMappings, sys.GidMappingsEnableSetgroups = sys.UidMappings, true
		}
	}
	output, err := supervisor.CombinedOutput()
	if !errors.As(err, new(*exec.ExitError)) {
		m.must(err)
	}
	return string(output)
}

// expect has a guest make each attempt, and checks which of them succeed.
func (m *machine) expect(succeeds map[string]bool) {
	m.t.Helper()
	command := []string{tester, guesttest.Try}
	for attempt := range succeeds {
		command = append(command, attempt)
	}
	output := m.run(command...)
	outcomes := guesttest.Outcomes(output)
	if len(outcomes) != len(succeeds) {
		m.t.Fatalf("the guest did not finish:\n%s", output)
	}
	for attempt, err := range outcomes {
		if (err == nil) != succeeds[attempt] {
			m.t.Errorf("%s: got the error %v, want success to be %v", attempt, err, succeeds[attempt])
		}
	}
}
