//go:build linux

// Package trust tests what keeps a fleet's people and machines apart.
// Each refusal is paired with the rightful party's success by the same means.
//
// A guard that gives way is reported with breach, which is what `make guards` looks for once it has taken that
// guard out.
package trust

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/guesttest"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// patience is only ever used up by a test that fails.
const patience = time.Minute

func TestMain(m *testing.M) {
	guesttest.Dispatch()
	harness.Main(m)
}

var installTester = sync.OnceValues(func() (string, error) { return guesttest.Install(harness.Bin) })

func breach(t *testing.T, format string, args ...any) {
	t.Helper()
	t.Errorf("BREACH in %s: %s", t.Name(), fmt.Sprintf(format, args...))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// newHome is a home of its own, in a directory that every uid may enter.
func newHome(t *testing.T) *harness.Fleet {
	f := harness.New(t)
	f.Must(os.Chmod(f.Dir, 0o755))
	f.Env = []string{"HOME=" + f.Dir, "SUDO_USER=", "PATH=/usr/bin:/bin"}
	return f
}

// found starts a fleet, for a test that runs beside others, and returns the admin's home.
func found(t *testing.T, members int) *harness.Fleet {
	t.Parallel()
	admin := newHome(t)
	admin.Up(members, harness.Calm...)
	return admin
}

func invite(admin *harness.Fleet, args ...string) string {
	return strings.TrimSpace(admin.Run(append([]string{"invite"}, args...)...))
}

func login(t *testing.T, admin *harness.Fleet, name string, flags ...string) *harness.Fleet {
	user := newHome(t)
	user.Run("login", invite(admin, append([]string{"user", name}, flags...)...))
	return user
}

// caller is an identity that speaks on the bus directly, with none of the client's manners.
type caller struct {
	*nats.Conn
	name string
}

func connect(t *testing.T, id bus.Identity, err error) caller {
	t.Helper()
	must(t, err)
	nc, err := bus.Connect(id, nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	must(t, err)
	t.Cleanup(nc.Close)
	return caller{nc, id.Name}
}

func asUser(t *testing.T, f *harness.Fleet) caller {
	id, err := auth.User(home.Home(f.Home))
	return connect(t, id, err)
}

func asMember(t *testing.T, f *harness.Fleet, name string) caller {
	id, err := auth.Issue(home.Home(f.Home), name)
	return connect(t, id, err)
}

// enrolEve makes a member that has no agent.
func enrolEve(t *testing.T, admin *harness.Fleet) caller {
	const name = "eve"
	f := newHome(t)
	token, err := auth.ParseToken(invite(admin, "member", name))
	must(t, err)
	_, err = auth.Enrol(t.Context(), home.Home(f.Home), token, name)
	must(t, err)
	return asMember(t, f, name)
}

func (c caller) ask(t *testing.T, verb string, req, reply proto.Message) error {
	return bus.Call(within(t), c.Conn, bus.API(c.name, verb), req, reply)
}

// listen returns once the bus has taken or refused each subscription. Messages from one sender arrive in order.
func (c caller) listen(t *testing.T, subjects ...string) <-chan *nats.Msg {
	heard := make(chan *nats.Msg, 1<<16)
	for _, subject := range subjects {
		_, err := c.ChanSubscribe(subject, heard)
		must(t, err)
	}
	must(t, c.Flush())
	return heard
}

// before returns what is heard ahead of a message on the subject last, which must come.
func before(t *testing.T, heard <-chan *nats.Msg, last string) (earlier []*nats.Msg) {
	t.Helper()
	for deadline := time.After(patience); ; {
		select {
		case msg := <-heard:
			if msg.Subject == last {
				return earlier
			}
			earlier = append(earlier, msg)
		case <-deadline:
			t.Fatalf("nothing came on %s", last)
		}
	}
}

// forbidden wants a request to have been refused for want of rights, and not for some other fault in it.
func forbidden(t *testing.T, what string, err error) {
	t.Helper()
	switch {
	case err == nil:
		breach(t, "%s", what)
	case fleet.CodeOf(err) != client.Forbidden:
		t.Errorf("%s: refused for the wrong reason: %v", what, err)
	}
}

// refuses wants a command to fail, and to say why.
func refuses(t *testing.T, f *harness.Fleet, why string, args ...string) {
	t.Helper()
	if stdout, stderr, code := f.Try(args...); code == 0 {
		breach(t, "sublet %.60q succeeded: %s", args, stdout)
	} else {
		contains(t, stderr, why)
	}
}

func awaitLogs(t *testing.T, f *harness.Fleet, name, part string) string {
	t.Helper()
	var logs strings.Builder
	f.Await(fmt.Sprintf("%q in the output of %s", part, name), func() bool {
		logs.Reset()
		must(t, f.Client().Logs(t.Context(), name, client.LogOptions{}, func(piece *pb.LogPiece) error {
			_, err := logs.Write(piece.GetData())
			return err
		}))
		return strings.Contains(logs.String(), part)
	})
	return logs.String()
}

func within(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}
