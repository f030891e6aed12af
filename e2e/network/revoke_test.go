//go:build linux

package network

import (
	"crypto/tls"
	"errors"
	"net"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (m *machine) checkRefused(member string) {
	m.t.Helper()
	c, err := client.Connect(client.Options{Home: m.Home, Member: member})
	if err == nil {
		c.Close()
	}
	if !errors.Is(err, client.ErrRevoked) {
		m.t.Errorf("connecting from %s gives %v", m.Home, err)
	}
}

// foundToRestart starts a fleet at an address that no other test can take while its bus is stopped.
func foundToRestart(t *testing.T) (*machine, *harness.Process) {
	return found(t, "--listen", newHost()+clientPort)
}

func TestRevokedAreCutOffForGood(t *testing.T) {
	t.Parallel()
	admin, up := foundToRestart(t)
	member, agent := admin.addMember("m1")
	alice, bob := admin.addUser("alice"), admin.addUser("bob")
	guest := admin.startCounter("m1")
	following := alice.awaitOutput(alice.start(harness.Sublet(), "events", "-f"), "bob has enrolled")
	unused := admin.invite("user", "alice")

	bob.says(1, words("revoke", "alice"), "only an admin")
	admin.says(1, words("revoke", "alise"), "alice")
	admin.run("revoke", "alice")
	alice.checkRefused("")
	admin.run("revoke", "m1")
	member.checkRefused("m1")
	for _, p := range []*harness.Process{following, agent} {
		admin.Await("a revoked process to end", p.Exited)
		contains(t, p.Output(), "revoked")
	}
	if harness.Alive(guest.PID) {
		t.Error("the guest of a revoked member still runs")
	}
	newMachine(t).says(1, words("login", unused), "withdrawn")

	// With no leader, the bus has only what it kept itself.
	up.Kill()
	admin.serve("serve", "bus")
	alice.checkRefused("")
	member.checkRefused("m1")
	admin.serve("serve", "leader")
	alice.says(1, words("ps"), "revoked")
	bob.run("ps")

	alice.run("login", admin.invite("user", "alice", "--id", "alice"))
	alice.run("ps")
	member.serve("join", admin.invite("member", "m1"))
	admin.checkResumed("m1")
}

func TestMemberRevokedWhileAwayIsTold(t *testing.T) {
	t.Parallel()
	admin, _ := found(t)
	member, agent := admin.addMember("m1")
	guest := admin.startCounter("m1")
	agent.End(syscall.SIGTERM)
	admin.run("revoke", "m1")
	member.awaitOutput(member.start(harness.Sublet(), "serve", "agent"), "revoked")
	member.run("leave", "--purge")
	if harness.Alive(guest.PID) {
		t.Error("the guest outlived its member")
	}
}

func TestARestoreLetsNobodyBackIn(t *testing.T) {
	t.Parallel()
	admin, up := foundToRestart(t)
	member, _ := admin.addMember("m1")
	alice, bob, carol := admin.addUser("alice"), admin.addUser("bob"), newMachine(t)
	token := admin.invite("user", "carol")
	admin.run("backup", admin.Path("fleet.backup"))
	carol.run("login", token)
	for _, name := range words("alice", "carol", "m1") {
		admin.run("revoke", name)
	}
	up.End(syscall.SIGTERM)
	admin.run("restore", "--replace", admin.Path("fleet.backup"))

	admin.serve("serve", "bus")
	alice.checkRefused("")
	carol.checkRefused("")
	member.checkRefused("m1")
	admin.serve("serve", "leader")
	bob.run("ps")
	newMachine(t).says(1, words("login", token), "withdrawn")
	admin.says(0, words("revoke", "alice"), "revoked before")
	admin.says(0, words("revoke", "m1"), "revoked before")
}

func TestServerThatWasAwayLearnsOfARevocation(t *testing.T) {
	t.Parallel()
	c, admin := foundTrio(t)
	alice := admin.addUser("alice")
	connect := func(server int) error {
		nc, err := nats.Connect(c.hosts[server]+clientPort,
			nats.UserCredentials(filepath.Join(alice.Home, "auth", "user.creds")))
		if err == nil {
			nc.Close()
		}
		return err
	}
	admin.Await("the third server to take her", func() bool { return connect(2) == nil })
	c.processes[2].End(syscall.SIGTERM)
	admin.run("revoke", "alice")
	c.machines[2].serve("up")
	for server := range c.hosts {
		admin.Await("each server to refuse her", func() bool { return errors.Is(connect(server), nats.ErrAuthorization) })
	}
}

func TestOtherServersEnrolUntilTheyAreRevoked(t *testing.T) {
	t.Parallel()
	c, admin := foundTrio(t)
	admin.awaitReplicated()
	ruth := newMachine(t)
	ruth.run("login", admin.invite("user", "ruth", "--admin"))

	c.processes[0].Kill()
	var token string
	ruth.Await("another server to make a token", func() bool {
		reply, err := ruth.Client().Invite(t.Context(), pb.Role_ROLE_USER,
			client.InviteOptions{Name: "alice", Lasts: time.Hour})
		token = reply.GetToken()
		return err == nil
	})
	alice := newMachine(t)
	alice.run("login", token)
	alice.run("ps")
	admin.serve("up")
	admin.awaitReplicated()
	alice.run("ps")

	stolen, err := tls.LoadX509KeyPair(filepath.Join(c.machines[2].Home, "auth", auth.ServerChainFile),
		filepath.Join(c.machines[2].Home, "auth", auth.ServerKeyFile))
	admin.Must(err)
	_, registrar, err := auth.OpenStandby(home.Home(c.machines[2].Home))
	admin.Must(err)
	if !admin.takesAsPeer(c.hosts[0], stolen) {
		t.Fatal("a server is refused before it is revoked")
	}
	admin.run("revoke", "s3")
	admin.Await("the revoked server to end", c.processes[2].Exited)
	for _, host := range c.hosts[:2] {
		admin.Await("its peers to refuse it", func() bool { return !admin.takesAsPeer(host, stolen) })
		admin.Await("its signing keys to be refused", func() bool {
			nc, err := nats.Connect(host+clientPort, nats.UserCredentialBytes(registrar.Credentials))
			if err == nil {
				nc.Close()
			}
			return errors.Is(err, nats.ErrAuthorization)
		})
	}
	ruth.Await("a user to learn of it", func() bool {
		ruth.Try("ps")
		return errors.Is(auth.CheckServer(home.Home(ruth.Home), stolen.Leaf), auth.ErrServerRevoked)
	})
}

// takesAsPeer is false only if the server has refused the certificate in so many words.
func (m *machine) takesAsPeer(host string, certificate tls.Certificate) bool {
	conn, err := new(net.Dialer).DialContext(m.t.Context(), "tcp", host+peerPort)
	if err != nil {
		return true
	}
	defer conn.Close()
	secure := tls.Client(conn, &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{certificate}})
	_, err = secure.Read(make([]byte, 1))
	return err == nil || !strings.Contains(err.Error(), "bad certificate")
}
