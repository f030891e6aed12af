//go:build linux

package interactive

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/textproto"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/e2e/harness"
)

// inbox gathers what a webhook and a mail server on loopback are sent.
type inbox struct {
	mu       sync.Mutex
	messages []string
	down     atomic.Bool
	refused  atomic.Int32
}

func (in *inbox) add(message string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.messages = append(in.messages, message)
}

func (in *inbox) with(text string) []string {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(in.messages), func(m string) bool { return !strings.Contains(m, text) })
}

func (in *inbox) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if in.down.Load() {
		in.refused.Add(1)
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	body, _ := io.ReadAll(r.Body)
	in.add(string(body))
}

func (in *inbox) serveMail(listener net.Listener) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		text := textproto.NewConn(conn)
		_ = text.PrintfLine("220 ready")
		for line, err := text.ReadLine(); err == nil; line, err = text.ReadLine() {
			if line == "DATA" {
				_ = text.PrintfLine("354 go on")
				body, _ := text.ReadDotBytes()
				in.add(string(body))
			}
			_ = text.PrintfLine("250 ok")
		}
		_ = text.Close()
	}
}

func TestAFailureIsToldOnceAcrossATakeover(t *testing.T) {
	t.Parallel()
	in, admin := &inbox{}, harness.New(t)
	hook := httptest.NewServer(in)
	defer hook.Close()
	relay, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	admin.Must(err)
	defer func() { _ = relay.Close() }()
	go in.serveMail(relay)
	admin.Must(os.Chmod(admin.Dir, 0o755))
	services := admin.Apart()
	ann := newUser(t, admin, "ann")

	contains(t, ann.sh("! sublet notify add "+hook.URL), "notify.hosts")
	admin.Run("settings", "set", "notify.hosts=127.0.0.1,example.org", "notify.smtp="+relay.Addr().String())
	ann.Run("notify", "add", hook.URL+"/password")
	ann.Run("notify", "add", "mailto:ann@example.org")
	contains(t, ann.Run("notify", "ls", "--json"), "/password", "mailto:ann@example.org")

	in.down.Store(true)
	ann.sh(`echo hunter22 | sublet secret set TOKEN
		! sublet run --name bad --secret TOKEN --notify end,fail -- sh -c 'seq 100; echo "key $TOKEN"; exit 3'`)
	ann.Await("the mail, and a post that is refused", func() bool {
		return len(in.with("Subject: sublet: bad has failed")) > 0 && in.refused.Load() > 1
	})
	ann.Await("the post to be stored again", func() bool { return storedNotifications(admin) == 1 })
	services[admin.Status().GetLeader()].Kill()
	in.down.Store(false)
	ann.Await("the post", func() bool { return len(in.with(`"event":"fail"`)) > 0 })
	ann.Run("run", "--name", "good", "--notify", "end", "--", "true")
	ann.Await("the next task's messages", func() bool { return len(in.with("good has succeeded")) == 2 })

	told := in.with("exited with code 3")
	if len(told) != 2 || len(in.with("hunter22")) > 0 || len(in.with("key ***")) != 2 || len(in.with("99")) < 2 {
		t.Errorf("the messages are %q", in.with(""))
	}
	if seen := admin.Run("events") + admin.Run("notify", "ls"); strings.Contains(seen, "password") {
		t.Errorf("another user is shown the address:\n%s", seen)
	}
}

func storedNotifications(f *harness.Fleet) (n int) {
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	defer js.Conn().Close()
	bucket, err := js.KeyValue(context.Background(), "fleet")
	f.Must(err)
	keys, err := bucket.ListKeysFiltered(context.Background(), "notification.>")
	f.Must(err)
	for range keys.Keys() {
		n++
	}
	return n
}
