// Guards builds sublet without each of its guards in turn, and checks that the tests of that guard then report
// a breach.
//
// It runs from the root of the repository, as root, and changes no file there.
// An argument picks guards by part of their name.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/e2e/overlay"
)

const testsDir = "e2e/trust"

func main() {
	if err := run(strings.Join(os.Args[1:], " ")); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(pick string) error {
	picked := slices.DeleteFunc(slices.Clone(guards), func(g guard) bool { return !strings.Contains(g.name, pick) })
	if len(picked) == 0 {
		return fmt.Errorf("no guard's name has %q in it; they are listed in %s/guards/table.go", pick, testsDir)
	}
	dir, err := os.MkdirTemp("", "sublet-guards-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	overlays, errs, all := make([]string, len(picked)), []error{}, []string{}
	for i, g := range picked {
		if overlays[i], err = overlay.Write(dir, g.edits); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", g.name, err))
		}
		all = append(all, g.tests...)
	}
	if len(errs) > 0 {
		return errors.Join(errs...)
	}
	// The tests are built once, from the code as it is. Only the sublet that they build and run lacks a guard.
	binary := filepath.Join(dir, "tests")
	if output, err := exec.CommandContext(context.Background(), "go", "test", "-c", "-o", binary,
		"./"+testsDir).CombinedOutput(); err != nil {
		return fmt.Errorf("building the tests: %w\n%s", err, output)
	}
	output, err := test(binary, "", all)
	if lacking := without(output, "--- PASS: %s (", all); err != nil || len(lacking) > 0 {
		return fmt.Errorf("%s\nwith every guard in place the tests must pass, and these did not: %q; some need root",
			output, lacking)
	}
	for i, g := range picked {
		began, verdict := time.Now(), "caught"
		output, err := test(binary, overlays[i], g.tests)
		if lacking := without(output, "BREACH in %s:", g.tests); err == nil || len(lacking) > 0 {
			verdict, errs = "MISSED", append(errs,
				fmt.Errorf("%s\nwithout the guard %q, these reported no breach: %q", output, g.name, lacking))
		}
		fmt.Printf("%s  %-34s by %2d of the tests  %3.0fs\n", verdict, g.name, len(g.tests), time.Since(began).Seconds())
	}
	return errors.Join(errs...)
}

// test runs the top-level tests that these belong to.
func test(binary, edited string, tests []string) (string, error) {
	var tops []string
	for _, name := range tests {
		top, _, _ := strings.Cut(name, "/")
		tops = append(tops, top)
	}
	cmd := exec.CommandContext(context.Background(), binary, "-test.v", "-test.timeout=5m", "-test.parallel=6",
		"-test.run=^("+strings.Join(tops, "|")+")$")
	if cmd.Dir = testsDir; edited != "" {
		cmd.Env = append(cmd.Environ(), "GOFLAGS="+os.Getenv("GOFLAGS")+" -overlay="+edited)
	}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// without returns the tests whose line is not in the output.
func without(output, line string, tests []string) []string {
	return slices.DeleteFunc(slices.Clone(tests),
		func(name string) bool { return strings.Contains(output, fmt.Sprintf(line, name)) })
}
