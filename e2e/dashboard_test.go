//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/browser"
	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/gputest"
)

const markup = `<img id="injected" src="/nothing" onerror="document.title='injected'">`

func signIn(t *testing.T, f *harness.Fleet) (tab *browser.Tab, address string) {
	tab, link := browser.Open(t), strings.TrimSpace(f.Run("dashboard"))
	address, _, _ = strings.Cut(link, "/#")
	tab.Load(address)
	tab.Await("#signedout", "sublet dashboard")
	tab.Load(link)
	tab.Await("#user", "admin")
	return tab, address
}

// postFromElsewhere has other sites' pages post a form to the dashboard, and waits for its answers.
// The first is on the same host, and so sends its cookie.
func postFromElsewhere(tab *browser.Tab, action string, fields ...string) {
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, `<!doctype html><form method="post" action="%s">%s<button>Post</button></form>`,
			action, strings.Join(fields, ""))
	}))
	defer other.Close()
	for _, site := range []string{other.URL, strings.Replace(other.URL, "127.0.0.1", "localhost", 1)} {
		tab.Load(site)
		tab.Click("button")
		tab.Await("pre", "cross-origin request")
	}
}

func TestTheDashboardInABrowser(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{Model: markup}))
	_, card := f.guest("a", "")
	f.lend("m2", gputest.New(t, gputest.Card{}))
	tab, address := signIn(t, f.Fleet)
	// A reload would lose this.
	browser.Eval[bool](tab, "window.unreloaded = true")
	stillText := func() {
		t.Helper()
		if browser.Eval[bool](tab, "!!document.getElementById('injected')") {
			t.Errorf("a user's text became an element of %s", browser.Eval[string](tab, "location.pathname"))
		}
	}

	tab.Await("#card-m1.lending", markup)
	tab.Await("#card-m1 .chip", "a")
	stillText()
	f.ownerAppears(gputest.Process{Card: card, MiB: 1000, Busy: true})
	tab.Await("#card-m1.parked", "in use by its owner", "a · parked")
	f.Run("settings", "set", "owner_for=1s")
	tab.Await("#card-m2.lending .chip", "a")
	tab.Await("#card-m1.busy")

	tab.Click(`#lately a[href="/moves/mv1"]`)
	tab.Await(".head .state", "done")
	tab.Await(".lead", "from m1 to m2", "in use by its owner")
	tab.Await("#scores", "m1 from", "m2 to")
	tab.Await(".waterfall", "copy the rest", "m1", "m2")

	tab.Click(`#menu a[href="/timeline"]`)
	for _, mark := range []string{
		"#lane-m1 .run.ran", "#lane-m1 .run.parked", "#lane-m1 .spell.taken", "#lane-m2 .run.ran", "#arrow-mv1",
	} {
		tab.Await(mark)
	}

	f.Run("run", "--detach", "--no-ship", "--name", "job", "--", "sh", "-c",
		`echo "$0"; until test -e "$1"; do sleep 0.1; done; echo later; exec sleep 600`, markup, f.Path("go-on"))
	f.Run("run", "--detach", "--no-ship", "--name", "next", "--after", "job", "--", "true")
	tab.Click(`#menu a[href="/work"]`)
	tab.Await("#queue", "next", "job")
	tab.Click(`#list a[href="/work/admin/job"]`)
	tab.Await("#log", markup)
	tab.Await("#facts", "<img")
	stillText()
	f.Write("go-on", "")
	tab.Await("#log", "later")
	if !browser.Eval[bool](tab, "window.unreloaded === true") {
		t.Error("the page was loaded again")
	}

	postFromElsewhere(tab, address+"/do/cancel", `<input name="keyspace" value="admin">`,
		`<input name="name" value="job">`)
	contains(t, f.Run("show", "job"), "job is a task: running")

	// The rest needs no mouse.
	tab.Load(address + "/work/admin/job")
	tab.TabTo("#do-cancel button")
	tab.Press("\r")
	tab.TabTo("#confirm .primary")
	tab.Press("\r")
	if task := f.AwaitTask("job"); task.GetResult() != "cancelled" {
		t.Errorf("it ended as %v", task)
	}
	tab.Await(".head .state", "cancelled")

	tab.TabTo(`#menu a[href="/mine"]`)
	tab.Press("\r")
	tab.Await("#stays-m1", "admin")
	tab.TabTo("#reclaim-m2 button")
	tab.Press("\r")
	tab.Await("#loan-m2", "m2 is reclaimed", "until you lend it again")
	contains(t, f.Run("guests", "m2"), "m2 is reclaimed")
	tab.TabTo(`#terms-m2 [name="idle"]`)
	tab.Press("soon\r")
	tab.Await("#toast.failed", "idle", "soon")
	tab.Press("\b\b\b\b\tann\r")
	tab.Await("#toast.failed", "no user ann")
	f.User("ann")
	tab.Press("\r")
	tab.Await("#toast", "m2 has new terms")
	contains(t, f.Run("guests", "m2"), "m2 is reclaimed")
	tab.Click("#lend-m2 button")
	tab.Await("#loan-m2 h2", "m2 is lent")
	contains(t, f.Run("lend", "m2"), "ann")

	f.up.End(syscall.SIGTERM)
	tab.Await("#trouble", "The connection is lost")
}
