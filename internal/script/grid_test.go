package script

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/core/definition"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestAGridsValueStaysText(t *testing.T) {
	const value = `a  * $(echo x); "it's" {n}`
	grid := []*pb.GridAxis{{Key: "v", Values: []string{"first", value}}, {Key: "n", Values: []string{"1", "2"}}}
	for _, c := range []struct {
		command []string
		want    string
	}{
		{[]string{"printf", "[%s]", "--v={v}", "{other}"}, "[--v=" + value + "][{other}]"},
		{[]string{"sh", "-c", `v=0; printf '[%s]' {v} "{v}" '{v}' ${v} $(({n} + 1))`},
			strings.Repeat("["+value+"]", 3) + "[0][2]"},
		{[]string{"sh", "-c", "for x in {v}; do sh -c 'printf [%s] {v}'; done; cat <<END\n{v}\nEND"},
			"[" + value + "]" + value + "\n"},
		{[]string{"python3", "-c", `print('{v}', {n} + 1)`}, value + " 2\n"},
	} {
		recipe := &pb.Recipe{Spec: &pb.Spec{Batch: &pb.Batch{}}, Steps: []*pb.Step{{Command: c.command, Grid: grid}}}
		spec := definition.StageSpec(&pb.Task{Step: 1, Stage: pb.Stage_STAGE_WORK}, recipe)
		command, err := Expand(spec.GetCommand(), definition.GridVariables(grid, 2))
		if err != nil {
			t.Fatal(err)
		}
		if out, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput(); string(out) != c.want {
			t.Errorf("%q printed %q (%v), want %q", command, out, err, c.want)
		}
	}
}
