//go:build linux

package runtime

import (
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"testing"

	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// A sandbox, and CRIU's caller in it, are this same program.
func TestMain(m *testing.M) {
	switch {
	case len(os.Args) == 2 && os.Args[1] == sandbox.Argument:
		sandbox.Main()
	case len(os.Args) > 2 && os.Args[1] == sandbox.CRIUArgument:
		if err := criu.Main(os.Args[2:]); err != nil {
			fmt.Print(err)
			os.Exit(1)
		}
	default:
		m.Run()
	}
}

func TestATrialPassesWithAndWithoutNetworks(t *testing.T) {
	if _, err := exec.LookPath("criu"); err != nil || os.Geteuid() != 0 {
		t.Skip("this needs root, and CRIU on the PATH; .ci/get-criu puts one in .tools")
	}
	for _, confined := range []bool{true, false} {
		users, release := &Users{Dir: t.TempDir(), Log: slog.New(slog.NewTextHandler(t.Output(), nil))}, rand.Text()
		if err := users.Probe(t.Context(), sandbox.Open{AllPorts: !confined}); err != nil {
			t.Fatal(err)
		}
		m := &Machine{Users: users, CRIU: criu.Probe(t.Context(), users.Confinement, users.OwnerPrivilege(), release)}
		if !m.CRIU.Facts().GetUntried() {
			t.Fatalf("a new release needs no trial: %v", m.CRIU.Facts())
		}
		m.TryCRIU(t.Context())
		can := m.CRIU.Facts()
		if can.GetUntried() || !can.GetOwners() || can.GetOthers() != confined || confined && can.GetLack() != "" {
			t.Errorf("after its trial the member says %v", can)
		}
	}
}
