//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestNewCodeIsLaidOverTheState(t *testing.T) {
	f := calmFleet(t, 1)
	const program = "{kind: program, name: app, command: [./run.sh], ship: code}"
	script := "#!/bin/sh\necho $SUBLET_ATTEMPT >> runs; echo changed > notes; echo %s $(ls) $(cat runs); exec sleep 600\n"
	f.Write("code/run.sh", fmt.Sprintf(script, "v1"))
	f.Write("code/notes", "shipped")
	f.Write("code/old.py", "")
	f.Write("code/big", strings.Repeat("0123456789", 5000))
	f.Apply(program)
	f.AwaitRunning("app", "m1")
	f.Write("code/run.sh", fmt.Sprintf(script, "v1"))
	contains(t, f.Apply(program), "app unchanged")

	f.Write("code/run.sh", fmt.Sprintf(script, "v2"))
	f.Must(os.Rename(f.Path("code/old.py"), f.Path("code/new.py")))
	if said := f.Apply(program); !strings.Contains(said, "app updated") || strings.Contains(said, "KiB sent") {
		t.Errorf("want an update that sends only what changed, got %s", said)
	}
	f.Await("the new code to run", func() bool { return strings.Contains(f.Run("logs", "app"), "v2") })
	contains(t, f.Run("logs", "app"), "v1 big notes old.py run.sh runs 1\nv2 big new.py notes run.sh runs 1 2\n")
}

func TestRollBackWhileNewCodeIsStillBeingFetched(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart()
	ship := func(version string) *pb.Definition {
		f.Write("code/run.sh", "#!/bin/sh\necho "+version+" >> "+f.Path("ran")+"; exec sleep 600\n")
		shipment, err := f.Client().Ship(t.Context(), f.Path("code"), client.ShipOptions{})
		f.Must(err)
		return &pb.Definition{
			Program: &pb.Program{Name: "app"}, Spec: &pb.Spec{Command: []string{"./run.sh"}, Ship: shipment.Manifest},
		}
	}
	apply := func(def *pb.Definition) {
		_, err := f.Client().Apply(t.Context(), []*pb.Definition{def}, client.ApplyOptions{})
		f.Must(err)
	}
	v1, v2 := ship("v1"), ship("v2")
	apply(v1)
	f.AwaitRunning("app", "")
	services["metrics"].Kill()
	apply(v2)
	f.Await("it to wait for the store",
		func() bool { return strings.Contains(f.Run("why", "app"), "fetching its files from the store") })
	apply(v1)
	f.Await("a second start", func() bool { return strings.Count(read(f.Path("ran")), "\n") == 2 })
	contains(t, read(f.Path("ran")), "v1\nv1\n")
}

func TestRollBackAfterAFailedSetupSetsUpAgain(t *testing.T) {
	f := calmFleet(t, 1)
	const program = `{kind: program, name: app, command: [sh, -c, "cat built && exec sleep 600"], setup: "%s"}`
	f.Apply(fmt.Sprintf(program, "echo good > built"))
	f.AwaitRunning("app", "m1")
	f.Apply(fmt.Sprintf(program, "rm -f built; false"))
	f.AwaitPlacement("app", "to fail",
		func(p *pb.PlacementView) bool { return strings.Contains(p.GetLastExit(), "failed in its setup") })
	f.Apply(fmt.Sprintf(program, "echo good > built"))
	f.AwaitRunning("app", "m1")
	contains(t, f.Run("logs", "app"), "good\ngood\n")
}
