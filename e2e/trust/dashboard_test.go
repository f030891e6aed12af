//go:build linux

package trust

import (
	"bufio"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// visitor speaks HTTP to the dashboard, with the headers that its page would send.
type visitor struct {
	t       *testing.T
	address string
	header  http.Header
}

func (v visitor) with(name, value string) visitor {
	v.header = maps.Clone(v.header)
	v.header.Set(name, value)
	return v
}

func (v visitor) request(method, path, form string) *http.Response {
	v.t.Helper()
	req, err := http.NewRequestWithContext(within(v.t), method, v.address+path, strings.NewReader(form))
	must(v.t, err)
	req.Header, req.Host = v.with("Content-Type", "application/x-www-form-urlencoded").header, v.header.Get("Host")
	resp, err := http.DefaultClient.Do(req)
	must(v.t, err)
	return resp
}

func (v visitor) do(action, form string) (status int, text string, cookies []*http.Cookie) {
	v.t.Helper()
	resp := v.request(http.MethodPost, "/do/"+action, form)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(v.t, err)
	return resp.StatusCode, string(body), resp.Cookies()
}

func (v visitor) may(action, form string) {
	v.t.Helper()
	if status, text, _ := v.do(action, form); status != http.StatusOK {
		v.t.Errorf("%s %s: %d %s", action, form, status, text)
	}
}

func (v visitor) mayNot(t *testing.T, want int, action, form string) {
	t.Helper()
	if status, text, _ := v.do(action, form); status == http.StatusOK {
		breach(t, "%s %s: %s", action, form, text)
	} else if status != want {
		t.Errorf("%s %s: refused for the wrong reason: %d %s", action, form, status, text)
	}
}

// see returns the first frame of a page that holds some text, or "" if the visitor is signed out first.
func (v visitor) see(path, awaited string) string {
	v.t.Helper()
	resp := v.request(http.MethodGet, "/live"+path, "")
	defer resp.Body.Close()
	lines := bufio.NewScanner(resp.Body)
	for lines.Buffer(nil, 1<<20); lines.Scan(); {
		var frame struct{ HTML string }
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok && json.Unmarshal([]byte(data), &frame) == nil &&
			strings.Contains(frame.HTML, awaited) && frame.HTML != "" {
			return frame.HTML
		}
	}
	must(v.t, lines.Err())
	return ""
}

// follow also returns the form that it signed in with.
func follow(t *testing.T, link string) (visitor, string) {
	t.Helper()
	address, code, _ := strings.Cut(strings.TrimSpace(link), "/#signin=")
	v, form := visitor{t, address, http.Header{}}, url.Values{"code": {code}}.Encode()
	status, key, cookies := v.do("signin", form)
	if status != http.StatusOK || len(cookies) != 1 {
		t.Fatalf("%s gave %d %s", link, status, key)
	}
	return v.with("Sublet-Key", key).with("Cookie", cookies[0].Name+"="+cookies[0].Value), form
}

func TestTheDashboardGivesNobodyMoreThanTheyHave(t *testing.T) {
	admin := found(t, 0)
	alice, bob := login(t, admin, "alice"), login(t, admin, "bob")
	admin.Serve("serve", "agent", "--name", "m1", "--owner", "alice")
	alice.Run("run", "--detach", "--no-ship", "--name", "hidden", "--", "sh", "-c", "echo $((6 * 7))nd; exec sleep 600")
	alice.AwaitRunning("hidden", "m1")
	const task, member = "keyspace=alice&name=hidden", "member=m1"
	asAlice, spent := follow(t, alice.Run("dashboard"))
	asBob, _ := follow(t, bob.Run("dashboard"))
	asAdmin, _ := follow(t, admin.Run("dashboard"))

	t.Run("signed out", func(t *testing.T) {
		for _, v := range []visitor{
			asAlice.with("Cookie", ""), asAlice.with("Sublet-Key", ""), asAlice.with("Cookie", "").with("Sublet-Key", ""),
		} {
			if v.mayNot(t, http.StatusUnauthorized, "cancel", task); v.see("/", "") != "" {
				breach(t, "the fleet is shown with the headers %v", v.header)
			}
		}
	})
	t.Run("a used link", func(t *testing.T) { asBob.mayNot(t, http.StatusUnauthorized, "signin", spent) })
	t.Run("another site", func(t *testing.T) {
		asAlice.with("Sec-Fetch-Site", "same-site").mayNot(t, http.StatusForbidden, "cancel", task)
		asAlice.with("Origin", "https://other.example").mayNot(t, http.StatusForbidden, "cancel", task)
		asAlice.with("Host", "other.example").mayNot(t, http.StatusMisdirectedRequest, "cancel", task)
	})
	t.Run("read-only", func(t *testing.T) {
		wall, _ := follow(t, alice.Run("dashboard", "--read-only"))
		wall.mayNot(t, http.StatusForbidden, "cancel", task)
		contains(t, wall.see("/work", "hidden"), "running")
	})
	t.Run("keyspaces", func(t *testing.T) {
		contains(t, asAlice.see("/work/alice/hidden", "42nd"), "Output")
		contains(t, asAlice.see("/", "hidden"), "card-m1")
		for path, awaited := range map[string]string{
			"/": "m1 joined", "/timeline": "lane-m1", "/work": "", "/members/m1": "", "/work/alice/hidden": "",
		} {
			if html := asBob.see(path, awaited); html == "" || strings.Contains(html, "/hidden") ||
				strings.Contains(html, "42nd") {
				breach(t, "bob's %s is %q", path, html)
			}
		}
		asBob.mayNot(t, http.StatusForbidden, "cancel", task)
	})
	t.Run("results", func(t *testing.T) {
		alice.Run("run", "--no-ship", "--name", "sweep", "--grid", "tag=<b>,<i>", "--",
			"sh", "-c", `echo "{\"loss\": 7$SUBLET_INDEX.5}" >metrics.json`)
		contains(t, asAlice.see("/work/alice/sweep", "/results"), "a grid of 2")
		html := asAlice.see("/work/alice/sweep/results?sort=-loss", "70.5")
		if contains(t, html, "&lt;b&gt;", `aria-sort="descending"`); strings.Index(html,
			"71.5") > strings.Index(html, "70.5") {
			t.Errorf("the trials are not sorted:\n%s", html)
		}
		if html := asBob.see("/work/alice/sweep/results", ""); strings.Contains(html, "70.5") {
			breach(t, "bob is shown %q", html)
		}
	})
	t.Run("owners", func(t *testing.T) {
		for user, v := range map[*harness.Fleet]visitor{bob: asBob, admin: asAdmin} {
			v.mayNot(t, http.StatusForbidden, "reclaim", member)
			v.mayNot(t, http.StatusForbidden, "lend", member+"&users=bob")
			_, err := user.Client().Order(within(t), "m1",
				&pb.OwnerRequest{Order: &pb.OwnerRequest_Reclaim{Reclaim: &pb.Reclaim{}}}, nil)
			forbidden(t, "another user reclaims m1", err)
		}
		refuses(t, bob, "its owner is alice", "guests", "m1")
		contains(t, admin.Run("guests", "m1"), "m1 is lent")

		contains(t, alice.Run("reclaim", "m1", "--for", "1h"), "m1 is reclaimed")
		contains(t, admin.Run("guests", "m1"), "m1 is reclaimed")
		contains(t, alice.Run("lend", "m1", "--disk", "9GiB"), "m1 is reclaimed", "9GiB")
		contains(t, alice.Run("lend", "m1"), "m1 is lent", "9GiB")
		contains(t, asAlice.see("/mine", "9GiB"), "hidden")
		asAlice.may("reclaim", member)
		asAlice.may("lend", member)
		refuses(t, alice, `did you mean "m1"`, "reclaim", "m11")
	})
	t.Run("revoked", func(t *testing.T) {
		admin.Run("revoke", "bob")
		login(t, admin, "bob")
		asBob.mayNot(t, http.StatusUnauthorized, "cancel", "keyspace=bob&name=none")
	})

	alice.AwaitOutput("hidden is a task: running", "show", "hidden")
	// A dashboard of her own needs nothing but her credentials.
	served := alice.Start(harness.Sublet(), "dashboard", "--here")
	alice.Await("a link", func() bool { return strings.Contains(served.Output(), "Ctrl-C") })
	link, _, _ := strings.Cut(served.Output(), "\n")
	here, _ := follow(t, link)
	contains(t, here.see("/", "Gained since"), "card-m1")
	here.may("cancel", task)
	if ended := alice.AwaitTask("hidden"); ended.GetResult() != "cancelled" {
		t.Errorf("it ended as %v", ended)
	}
	asAlice.may("signout", "")
	asAlice.mayNot(t, http.StatusUnauthorized, "retry", task)
}
