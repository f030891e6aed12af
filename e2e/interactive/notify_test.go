//go:build linux

package interactive

import (
	"context"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"net/textproto"
	"os"
	"path/filepath"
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
	posts    atomic.Int32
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

// ServeHTTP refuses the first post, and leaves the second unanswered until its sender has gone.
func (in *inbox) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	switch in.posts.Add(1) {
	case 1:
		w.WriteHeader(http.StatusServiceUnavailable)
	case 2:
		<-r.Context().Done()
	default:
		in.add(string(body))
	}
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

func TestAFailureIsToldThoughItsLeaderDiesWhileSending(t *testing.T) {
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

	leader := services[admin.Status().GetLeader()]
	ann.sh(`echo hunter22 | sublet secret set TOKEN
		! sublet run --name bad --secret TOKEN --notify end,fail -- sh -c 'seq 100; echo "key $TOKEN"; exit 3'`)
	ann.Await("the mail, and a post that is left unanswered", func() bool {
		return len(in.with("Subject: sublet: bad has failed")) > 0 && in.posts.Load() > 1
	})
	ann.Await("only the post to be left", func() bool { return storedNotifications(admin) == 1 })
	leader.Kill()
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
	admin.Must(filepath.WalkDir(filepath.Join(admin.Home, "store"), func(path string, _ fs.DirEntry, _ error) error {
		// A directory, or a file that the bus has since replaced, reads as empty.
		if stored, _ := os.ReadFile(path); strings.Contains(string(stored), hook.URL+"/password") {
			t.Errorf("%s has the address in the clear", path)
		}
		return nil
	}))
	ann.Run("notify", "rm", hook.URL+"/password")
	if left := strings.TrimSpace(ann.Run("notify", "ls")); left != "mailto:ann@example.org" {
		t.Errorf("the addresses are %q", left)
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
