//go:build linux

package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// journal keeps a CSV and a database open, and its first attempt stalls halfway through rewriting its checkpoint.
const journal = `
import os, sqlite3, time
start = int(open("position").read()) if os.path.exists("position") else 0
db, rows = sqlite3.connect("rows.db", isolation_level=None), open("rows.csv", "a", buffering=1)
db.execute("pragma journal_mode=wal")
db.execute("create table if not exists rows(n)")
for n in range(start + 1, 21):
    print(n, file=rows)
    db.execute("insert into rows values(?)", [n])
    with open("position", "w") as f:
        f.write(str(n))
    if n == 10 and start == 0:
        print("whole")
        while not os.path.exists("go"):
            time.sleep(0.02)
        with open("position", "wb", buffering=0) as f:
            f.write(b"x")
            print("torn")
            time.sleep(600)
print("from", start, "with", *db.execute("select count(*) from rows").fetchone())
`

func TestALostMembersSnapshotHasWhatWasOpen(t *testing.T) {
	t.Parallel()
	need(t, "python3", "install the package of that name")
	admin := harness.New(t)
	admin.WithoutCRIU()
	admin.Up(0, append([]string{"lost_after=6s"}, harness.Calm...)...)
	agent, ann := admin.Agent("m1"), admin.User("ann")
	l := lab{t, admin, ann}
	ann.InProject("")
	ann.Write("project/journal.py", journal)
	ann.Run("run", "--detach", "--name", "journal", "--snapshot-every", "1s", "--", "python3", "journal.py")
	ann.Run("run", "--detach", "--name", "rows", "--snapshot-every", "1s", "--", "sh", "-c",
		`exec 3>> rows; for i in $(seq 20); do echo $i >&3; `+stall+`; done`)
	snapshotted := func(name, after string) {
		ann.AwaitOutput(after, "logs", name)
		now := time.Now()
		ann.AwaitPlacement(name, "to have a later snapshot", func(p *pb.PlacementView) bool {
			return p.GetSnapshot().GetTakenAt().AsTime().After(now)
		})
	}
	snapshotted("journal", "whole")
	ann.Run("exec", "journal", "--", "touch", "go")
	snapshotted("journal", "torn")
	snapshotted("rows", "ready")
	admin.Agent("m2")
	agent.Kill()
	for _, pid := range admin.Keepers("m1") {
		admin.Must(syscall.Kill(pid, syscall.SIGTERM))
	}
	for name, file := range map[string]string{"journal": "rows.csv", "rows": "rows"} {
		ann.Run("wait", name)
		ann.Run("get", name)
		l.want("sublet-out/"+name+"/0/"+file, rowsUpTo(20))
		contains(t, ann.Run("why", name), "attempt 1 on m1 was lost with its member")
	}
	contains(t, ann.Run("logs", "journal"), "from 10 with 20")
}

func TestASnapshotThatFailsIsTold(t *testing.T) {
	f := calmFleet(t, 1)
	f.Run("run", "--detach", "--no-ship", "--name", "deep", "--snapshot-every", "1s", "--", "sh", "-c",
		`mkdir -p $(printf 'd/%.0s' $(seq 300)); sleep 600`)
	f.AwaitOutput("the last snapshot of deep.* failed: .*nested more than", "why", "deep")
	f.AwaitOutput("deep.* could not be snapshotted on m1", "events")
}
