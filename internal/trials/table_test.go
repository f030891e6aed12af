package trials

import (
	"errors"
	"strings"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestATableSortsByNumberAndKeepsTextAsText(t *testing.T) {
	trials := &client.Trials{Keys: []string{"state"}}
	for i, metrics := range []string{
		`{"loss": 10, "state": "=1+1"}`, `{"loss": NaN}`, `{}`, `{"loss": -9e-1, "@a": "x,\"y"}`,
	} {
		trials.Rows = append(trials.Rows, client.Trial{
			Index: uint32(i), Values: []string{"-v"}, State: fleet.SubSucceed, Member: "m1",
			Result: &pb.Result{Metrics: definition.ParseMetrics([]byte(metrics))},
		})
	}
	table := New(trials)
	var out strings.Builder
	if err := errors.Join(table.Sort("-loss"), table.WriteCSV(&out)); err != nil {
		t.Fatal(err)
	}
	const want = `index,values.state,state,run_ms,member,loss,metrics.state,'@a
0,'-v,succeed,,m1,10,'=1+1,
3,'-v,succeed,,m1,-9e-1,,"x,""y"
1,'-v,succeed,,m1,NaN,,
2,'-v,succeed,,m1,,,
`
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
	if err := table.Sort("los"); err == nil || !strings.Contains(err.Error(), `"loss"`) {
		t.Errorf("a misspelt column gives %v", err)
	}
}
