//go:build linux

package e2e

import (
	"errors"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/sublet/sublet/e2e/harness"
)

// TestScripts runs the stories in testdata, each with a home of its own. Besides testscript's commands they have:
//
//	up MEMBERS [SETTING…]     start a fleet that no load disturbs
//	serve ARGS…               start `sublet serve ARGS…`
//	await PATTERN ARGS…       run `sublet ARGS…` until its output matches
//	exits CODE ARGS…          run `sublet ARGS…`, which must exit with this code
func TestScripts(t *testing.T) {
	t.Parallel()
	type fleetKey struct{}
	fleetOf := func(ts *testscript.TestScript) *harness.Fleet { return ts.Value(fleetKey{}).(*harness.Fleet) }
	testscript.Run(t, testscript.Params{
		Dir: "testdata", RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			f := harness.New(env.T().(testing.TB))
			env.Values[fleetKey{}] = f
			env.Setenv("SUBLET_HOME", f.Home)
			env.Setenv("PATH", harness.Bin+string(os.PathListSeparator)+env.Getenv("PATH"))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"up": func(ts *testscript.TestScript, _ bool, args []string) {
				members, err := strconv.Atoi(args[0])
				ts.Check(err)
				fleetOf(ts).Up(members, slices.Concat(harness.Calm, args[1:])...)
			},
			"serve": func(ts *testscript.TestScript, _ bool, args []string) {
				fleetOf(ts).Serve(append([]string{"serve"}, args...)...)
			},
			"await": func(ts *testscript.TestScript, _ bool, args []string) {
				pattern, f := regexp.MustCompile("(?m)"+args[0]), fleetOf(ts)
				f.Await(args[0], func() bool {
					stdout, stderr, _ := f.Try(args[1:]...)
					return pattern.MatchString(stdout + stderr)
				})
			},
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				exit, ok := errors.AsType[*exec.ExitError](ts.Exec("sublet", args[1:]...))
				if !ok || strconv.Itoa(exit.ExitCode()) != args[0] {
					ts.Fatalf("want exit code %s, got %v", args[0], exit)
				}
			},
		},
	})
}
