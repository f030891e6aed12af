package send

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sublet/sublet/internal/core/notify"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestARedirectIsFollowedOnlyToAnAllowedHost(t *testing.T) {
	var posts atomic.Int32
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { posts.Add(1) }))
	defer other.Close()
	first := httptest.NewServer(http.RedirectHandler(other.URL, http.StatusTemporaryRedirect))
	defer first.Close()
	n, settings := &pb.Notification{Address: first.URL + "/password"},
		notify.Settings{Hosts: first.Listener.Addr().String()}
	err := Message(t.Context(), settings, n, "")
	if err == nil || errors.Is(err, ErrLater) || posts.Load() != 0 || strings.Contains(err.Error(), "password") {
		t.Errorf("a redirect elsewhere gave %v and %d posts", err, posts.Load())
	}
	settings.Hosts += "," + other.Listener.Addr().String()
	if err := Message(t.Context(), settings, n, ""); err != nil || posts.Load() != 1 {
		t.Errorf("an allowed redirect gave %v and %d posts", err, posts.Load())
	}
}

func TestOnlyWhatWasSurelyNotTakenIsTriedAgain(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		code, err := strconv.Atoi(r.URL.Path[1:])
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(code)
	}))
	defer server.Close()
	for path, again := range map[string]bool{"/503": true, "/429": true, "/404": false, "/504": false, "/hang-up": false} {
		err := Message(t.Context(), notify.Settings{Hosts: "127.0.0.1"}, &pb.Notification{Address: server.URL + path}, "")
		if err == nil || errors.Is(err, ErrLater) != again {
			t.Errorf("%s gives %v", path, err)
		}
	}
}

func TestLastLines(t *testing.T) {
	if got := LastLines("a\n10%\r\x1b[32m100%\x1b[0m\r\nend\x00\xff\n", 2); got != "100%\nend" {
		t.Errorf("got %q", got)
	}
}
