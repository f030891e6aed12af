//go:build linux

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/browser"
	"github.com/sublet/sublet/e2e/harness"
)

func TestTheDashboardAsAnInvitedUserAndOwner(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	// Other tests would take the usual port during the restart.
	up := f.Serve("up", "--members", "1", "--http", "127.0.0.1:0")
	f.Run(append([]string{"settings", "set"}, harness.Calm...)...)
	ann := f.User("ann")
	ann.InProject("")
	var list strings.Builder
	for i := range 70 {
		fmt.Fprintf(&list, "rate-%d\n", i)
	}
	ann.Run("run", "--detach", "--no-ship", "--name", "sweep", "--each", ann.Write("list", list.String()), "--",
		"sh", "-c", `echo made >file; test $SUBLET_INDEX != 66`)
	ann.Run("run", "--detach", "--no-ship", "--name", "talker", "--", "seq", "-f", "line %g.", "1000")
	tab, link := browser.Open(t), strings.TrimSpace(ann.Run("dashboard"))
	address, _, _ := strings.Cut(link, "/#")
	tab.Load(link)
	tab.Await("#user", "ann")

	ann.AwaitTask("sweep")
	contains(t, ann.Run("show", "sweep"), "rate-66", "64 of the 70")
	contains(t, ann.Run("show", "sweep/69", "--json"), `"item": "rate-69"`)
	tab.Load(address + "/work?q=failed")
	tab.Click(`#list a[href="/work/ann/sweep"]`)
	tab.Await("#placements tbody tr", "rate-66", "error (exit 1)")
	tab.Click(`#placements a[href$="page=2"]`)
	tab.Click("#result-69 a")
	tab.Await("#result-69", "rate-69", "exited with code 0")

	tab.Load(address + "/work/ann/talker")
	tab.Await("#log-parts", "701–1000", "sublet logs talker")
	for _, lines := range []string{"401–700", "101–400", "1–100"} {
		tab.Click("#earlier")
		tab.Await("#log-parts", "Lines "+lines)
	}
	tab.Await("#log p", "line 1.")
	tab.Click("#latest")
	tab.Await("#log", "line 1000.")

	tab.Load(address + "/share")
	tab.Await("#tree thead", "GiB-hours", "Usage")

	f.Serve("serve", "agent", "--name", "hers", "--owner", "ann", "--cpus", "0")
	tab.Look(390, 844, "light")
	tab.Load(address + "/mine")
	tab.Await("#cores-hers", "1 (CPU 0)")
	browser.Eval[string](tab, `document.querySelector('#reclaim-hers [name="for"]').value = "1h"`)
	for range 2 {
		browser.Eval[string](tab, `document.getElementById("toast").textContent = ""`)
		tab.Click("#reclaim-hers button")
		tab.Await("#toast", "hers is reclaimed")
	}
	tab.Click("#terms-hers button")
	tab.Await("#toast", "no term was changed")
	if _, stderr, _ := ann.Try("lend", "hers", "--users", "ann,bobb"); !strings.Contains(stderr, "no user bobb") {
		t.Errorf("an unknown user in the terms gave %q", stderr)
	}
	loan := ann.Run("lend", "hers", "--disk", "9GiB")
	if contains(t, loan, "hers is reclaimed", "9GiB"); strings.Contains(loan, "until `sublet lend`") {
		t.Errorf("two taps made a reclaim that never ends: %s", loan)
	}

	tab.Load(strings.TrimSpace(ann.Run("dashboard", "--read-only", "--lasting")))
	tab.Await("#user", "ann (read-only)")
	up.End(syscall.SIGTERM)
	tab.Await("#trouble", "The connection is lost")
	f.Up(2)
	tab.Await("#card-m2")
	f.Run("revoke", "ann")
	tab.Await(`body[data-state="out"]`)
}
