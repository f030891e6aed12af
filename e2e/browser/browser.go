//go:build linux

// Package browser drives a real, headless Chromium, as a person would: with the mouse and the keyboard.
package browser

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
)

const (
	// patience is only ever used up by a test that fails.
	patience  = 90 * time.Second
	pollEvery = 40 * time.Millisecond
)

// Tab is the one tab of a browser with an empty profile.
type Tab struct {
	t   testing.TB
	ctx context.Context
}

// Open starts a browser that lasts until the test ends.
func Open(t testing.TB) *Tab {
	t.Helper()
	path, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip("chromium is not installed")
	}
	options := slices.Concat(chromedp.DefaultExecAllocatorOptions[:], []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.StartTimeout(patience),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("hide-scrollbars", true),
		// Whatever Chromium would fetch for itself, it finds no host but this one.
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
	})
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stop)
	ctx, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(closeTab)
	tab := &Tab{t, ctx}
	// The first action starts the browser, which lives as long as that action's context.
	tab.must(chromedp.Do(ctx, chromedp.EmulateViewport(1440, 900)))
	return tab
}

func (tab *Tab) must(err error) {
	tab.t.Helper()
	if err != nil {
		tab.t.Fatal(err)
	}
}

func run[T any](tab *Tab, action chromedp.Action[T]) T {
	tab.t.Helper()
	ctx, cancel := context.WithTimeout(tab.ctx, patience)
	defer cancel()
	value, err := chromedp.Run(ctx, action)
	tab.must(err)
	return value
}

// Eval returns the value of a JavaScript expression, or of the promise that it makes.
func Eval[T any](tab *Tab, format string, args ...any) T {
	tab.t.Helper()
	return run(tab, chromedp.Evaluate[T](fmt.Sprintf(format, args...), chromedp.EvalAwaitPromise))
}

// Load loads an address afresh.
func (tab *Tab) Load(url string) {
	tab.t.Helper()
	run(tab, chromedp.Navigate("about:blank"))
	run(tab, chromedp.Navigate(url))
}

// Text is that of all the visible elements that match, a line each.
func (tab *Tab) Text(selector string) string {
	tab.t.Helper()
	return Eval[string](tab, `[...document.querySelectorAll(%q)].filter(e => e.checkVisibility())
		.map(e => e.textContent.replace(/\s+/g, " ") + "\n").join("")`, selector)
}

func (tab *Tab) await(what string, done func() bool) {
	tab.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(pollEvery) {
		if time.Now().After(deadline) {
			tab.t.Fatalf("gave up waiting for %s; %s shows:\n%s",
				what, Eval[string](tab, "location.href"), Eval[string](tab, "document.body.innerText"))
		}
	}
}

// Await waits until something that matches is shown, with all these texts.
func (tab *Tab) Await(selector string, texts ...string) {
	tab.t.Helper()
	tab.await(fmt.Sprintf("%s to show %q", selector, texts), func() bool {
		shown := tab.Text(selector)
		return shown != "" && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(shown, text) })
	})
}

// AwaitGone waits until nothing that matches is shown.
func (tab *Tab) AwaitGone(selector string) {
	tab.t.Helper()
	tab.await(selector+" to go", func() bool { return tab.Text(selector) == "" })
}

// Click clicks the middle of an element, once it is shown.
// A live page may shift meanwhile, so a click that lands elsewhere is swallowed, and made again.
func (tab *Tab) Click(selector string) {
	tab.t.Helper()
	tab.await("a click on "+selector, func() bool {
		tab.Await(selector)
		at := Eval[[2]float64](tab, `{
			window.missed = true;
			addEventListener("click", (click) => {
				if ((window.missed = !click.target.closest(%[1]q))) { click.preventDefault(); click.stopPropagation(); }
			}, {capture: true, once: true});
			const e = document.querySelector(%[1]q);
			e.scrollIntoView({block: "center"});
			const box = e.getClientRects()[0];
			[box.x + box.width / 2, box.y + box.height / 2];
		}`, selector)
		run(tab, chromedp.MouseClickXY(at[0], at[1]))
		// That fails if the click has led to another document.
		missed, err := chromedp.Run(tab.ctx, chromedp.Evaluate[bool]("window.missed === true"))
		return err != nil || !missed
	})
}

// Press types on the keyboard.
func (tab *Tab) Press(keys string) {
	tab.t.Helper()
	run(tab, chromedp.KeyEvent(keys))
}

// TabTo presses Tab until an element has the focus.
func (tab *Tab) TabTo(selector string) {
	tab.t.Helper()
	tab.Await(selector)
	const most = 200
	for range most {
		if tab.Press("\t"); Eval[bool](tab, "document.activeElement.matches(%q)", selector) {
			return
		}
	}
	tab.t.Fatalf("the keyboard does not reach %s", selector)
}

// Look sets the window's size, and its colour scheme to light or dark.
func (tab *Tab) Look(width, height int64, scheme string) {
	tab.t.Helper()
	run(tab, chromedp.EmulateViewport(width, height))
	_, err := chromedp.Call(tab.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	tab.must(err)
}

// Screenshot writes the whole page as a PNG.
func (tab *Tab) Screenshot(path string) {
	tab.t.Helper()
	tab.must(os.WriteFile(path, run(tab, chromedp.FullScreenshot(100)), 0o644))
}
